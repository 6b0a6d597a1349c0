"""The INT8 form of a product, in plain PyTorch. `cuda/folding.cuh` and `quantize.cuh` match it.

One INT8 tensor core step spans a whole block, so a block's scale cannot wait for the accumulator.
It is folded into the operand: each weight is rounded again, to INT8 under one gain for its row.
Each token is rounded to INT8 under one scale.

An outlier would set that scale and cost all other columns their precision. So both sides are first
rotated by a Hadamard matrix of order 4, which leaves their product as it is and halves a lone
peak. It needs no statistics, and mixes only columns that one lane holds:

    rotated[i] = v[0] + v[1] + v[2] + v[3] - 2 * v[i]

Those are the columns c, c + 8, c + 16 and c + 24 of a run of 32. They must share a scale, so in
blocks of 16 they are c, c + 1, c + 8 and c + 9.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from blockq_kernels.experts import PackedExperts
from blockq_kernels.format import Fields, Format, row_chunks
from blockq_kernels.layout import (
    STRIP_ROWS,
    PackedMatrix,
    gains_of,
    read_rows,
    with_gain_section,
)

OPERAND_COLUMNS = 32  # of one tensor core step, to which both sides are padded

_TOP = 127
_ONE = 256  # an INT8 step, in the kernels' fixed point
_LEAST_PEAK = 2**-100  # a row of zeros needs a scale too


def rotated_run(format: Format) -> int:
    """The columns within which the rotation mixes."""
    return min(format.block_size, OPERAND_COLUMNS)


def rotate(values: Tensor, run: int) -> Tensor:
    """Rotate the last axis of float32 values, padded to whole operands. Sums go as on the GPU."""
    values = F.pad(values, (0, -values.shape[-1] % OPERAND_COLUMNS))
    sixteens, eights, parities = -4, -3, -1
    columns = values.unflatten(-1, (-1, 2, 2, 4, 2))
    pairs = torch.add(*columns.split(1, eights))
    totals = torch.add(*pairs.split(1, sixteens if run == OPERAND_COLUMNS else parities))
    return totals.sub(columns, alpha=2).flatten(-5)


def quantize_tokens(x: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Each token's INT8 codes, as float32, and its scale. A NaN or an infinity spoils its token."""
    rotated = rotate(x.float(), rotated_run(format))
    peaks = rotated.abs().amax(-1, keepdim=True).clamp_(min=_LEAST_PEAK)
    return rotated.mul_(_divided(_TOP, peaks)).round_(), peaks / torch.full_like(peaks, _TOP)


def fold_rows(weight: PackedMatrix, rows: slice) -> tuple[Tensor, Tensor]:
    """The INT8 weights of a run of rows, as float32, and each row's scale."""
    codes, scales = _rotated_codes(read_rows(weight, rows), weight)
    gains = gains_of(weight, rows)
    # The product of two rotated sides is four times too large.
    return _folded(codes, scales, gains, weight).flatten(1), _divided(_ONE / 4, gains)


def with_gains(weight: PackedMatrix) -> PackedMatrix:
    """A copy that can also multiply in 8 bits. It grows by four bytes a row."""
    layout = replace(weight.layout, activation_bits=8)
    gains = weight.data.new_ones(layout.strips * STRIP_ROWS, dtype=torch.float32)
    for rows, codes, scales in _rotated_chunks(weight):
        peaks = codes.abs().amax(-1, keepdim=True)
        room = _TOP * _ONE - peaks * _ratio_steps(weight, len(codes)) / 2  # if a ratio rounds up
        gains[rows] = room.div_(peaks.mul_(scales.abs()).clamp_(min=_LEAST_PEAK)).amin((1, 2))
    return with_gain_section(weight, gains)


def experts_with_gains(experts: PackedExperts) -> PackedExperts:
    """The same for both stacks of a layer of experts."""
    count = len(experts.up)
    up, down = (with_gains(m).data.unflatten(0, (count, -1)) for m in experts.as_tall_matrices())
    return replace(experts, up=up, down=down, layout=experts.layout.at(8))


def folding_error(weights: Iterable[PackedMatrix]) -> float:
    """The RMS error that folding adds to a layer's matrices, as a share of a typical weight.

    That is the RMS of a row's median run of columns, so that an outlier cannot hide its own harm.
    """
    errors, typical = [], []
    for weight in weights:
        for rows, codes, scales in _rotated_chunks(weight):
            gains, exact = gains_of(weight, rows), codes * scales
            folded = _folded(codes, scales, gains, weight).div_(gains[:, None, None] / _ONE)
            errors.append(folded.sub_(exact).square_().mean((1, 2)).sum())
            typical.append(exact.square_().mean(-1).median(-1).values.sum())
    error = torch.stack(errors).sum()
    return float((error / torch.stack(typical).sum()).sqrt()) if error else 0.0


def _rotated_chunks(weight: PackedMatrix) -> Iterator[tuple[slice, Tensor, Tensor]]:
    layout = weight.layout
    for rows in row_chunks(layout.rows, layout.columns, weight.data.device, STRIP_ROWS):
        yield rows, *_rotated_codes(read_rows(weight, rows), weight)


def _rotated_codes(fields: Fields, weight: PackedMatrix) -> tuple[Tensor, Tensor]:
    """Exact whole numbers as [row, run, column], and their scales as [row, run, 1]."""
    layout, run = weight.layout, rotated_run(weight.layout.format)
    steps, scales = fields.steps(layout.format).flatten(1), fields.whole_scales()
    if layout.format.is_fp4:  # twice its values are whole
        steps, scales = steps.mul_(2), scales / 2
    codes = rotate(steps[:, : layout.columns], run).unflatten(1, (-1, run))
    scales = scales.repeat_interleave(layout.format.block_size // run, dim=1)
    return codes, F.pad(scales, (0, codes.shape[1] - scales.shape[1]))[..., None]


def _folded(codes: Tensor, scales: Tensor, gains: Tensor, weight: PackedMatrix) -> Tensor:
    """Two neighbouring weights share a 32-bit sum, in which a negative first one borrows."""
    steps = _ratio_steps(weight, len(codes))
    # A block of zeros may have any scale, and 0 * inf is NaN.
    ratios = (scales * (gains[:, None, None] / steps)).round_().mul_(steps).nan_to_num_()
    fixed = (codes * ratios).add_(_ONE / 2)
    fixed[..., 1::2] -= 1 + (fixed[..., ::2] < 0)
    return fixed.div_(_ONE).floor_()


def _ratio_steps(weight: PackedMatrix, rows: int) -> Tensor:
    """As [row, 1, 1]. The kernels leave narrow integers of a strip's last 8 rows shifted."""
    format = weight.layout.format
    place = format.bits if format.bits <= 4 and not format.is_fp4 else 0
    is_shifted = torch.arange(rows, device=weight.data.device) % STRIP_ROWS >= STRIP_ROWS // 2
    return torch.where(is_shifted, 2.0**place, 1.0)[:, None, None]


def _divided(numerator: float, denominators: Tensor) -> Tensor:
    """A true division. PyTorch would multiply a number by the reciprocals."""
    return torch.full_like(denominators, numerator).div_(denominators)
