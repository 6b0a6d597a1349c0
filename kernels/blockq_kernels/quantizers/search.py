"""The search for each block's scale and zero point, of the least squared error."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from blockq_kernels import subnormal
from blockq_kernels.format import Fields, Format, middle_code

# Steps added to round-to-nearest's count. More steps clip the extremes for a finer grid.
_RANGE_STRETCHES = (-1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0)
_PEAK_STRETCHES = (-1.0, -0.75, -0.5, -0.25, 0.0, 0.25, 0.5, 0.75, 1.0)

# No column counts for less than this share of its block's most important one.
_LEAST_SHARE = 1e-6


def check_finite(peaks: Tensor) -> None:
    if not peaks.isfinite().all():
        raise ValueError("weight holds NaN or infinite values, which cannot be quantized")


def block_shares(importance: Tensor, block_size: int) -> Tensor:
    """Each column's importance relative to its block's greatest, as [..., blocks, block_size]."""
    if not (importance.isfinite() & (importance >= 0)).all():
        raise ValueError("importance must be finite and not negative")
    padded = F.pad(importance.float(), (0, -importance.shape[-1] % block_size))
    blocks = padded.unflatten(-1, (-1, block_size))
    return (blocks / blocks.amax(-1, keepdim=True)).nan_to_num_(1).clamp_(min=_LEAST_SHARE)


def quantize_rows(
    weight: Tensor, format: Format, dtype: torch.dtype, shares: Tensor | None = None
) -> Fields:
    """The codes, zero points and scales in `dtype` of some rows."""
    bits, block_size, symmetric = format.bits, format.block_size, format.symmetric
    # Every grid holds zero exactly, so padding a short block does not sway its search.
    padded = F.pad(weight.float(), (0, -weight.shape[1] % block_size))
    blocks = padded.contiguous().view(len(weight), -1, block_size)  # strides would reorder sums
    peak = blocks.abs().amax(-1, keepdim=True)
    check_finite(peak)

    scale, zero = _search(blocks, peak, bits, symmetric, dtype, shares)
    steps = _nearest_steps(blocks, scale, zero, bits).nan_to_num_(0)  # 0 / 0 in an empty block
    finite_steps = (torch.finfo(dtype).max / scale.abs()).floor()
    codes = steps.clamp_(-finite_steps, finite_steps) + zero
    codes, scales, zeros = codes.byte(), scale.squeeze(-1).to(dtype), zero.squeeze(-1).byte()

    tiny = ((scale.abs() < subnormal.least_precise_scale(dtype)) & (peak > 0)).squeeze(-1)
    if tiny.any():
        their_shares = None if shares is None else shares.expand_as(blocks)[tiny]
        codes[tiny], scales[tiny], zeros[tiny] = subnormal.recode(
            blocks[tiny], scales[tiny], zeros[tiny], bits, symmetric, their_shares
        )
    return Fields(codes, scales, zeros)


def _search(
    blocks: Tensor,
    peak: Tensor,
    bits: int,
    symmetric: bool,
    dtype: torch.dtype,
    shares: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Of the candidate grids, each refitted and rounded to `dtype`, the one of least error."""
    unit = blocks / peak  # squares of the weights themselves could overflow or vanish
    best_gain, best_scale = torch.zeros_like(peak), torch.zeros_like(peak)
    best_zero = torch.full_like(peak, middle_code(bits))
    for step, zero in (_peak_grids if symmetric else _range_grids)(unit, bits):
        steps = _nearest_steps(unit, step, zero, bits)
        weighted = steps if shares is None else steps * shares
        overlap = (weighted * unit).sum(-1, keepdim=True)
        norm = steps.mul_(weighted).sum(-1, keepdim=True)
        scale = (overlap / norm * peak).to(dtype).float()
        # The squared error is |unit|^2 - gain. An empty block gains NaN, which never wins.
        fitted = scale / peak
        gain = fitted * (2 * overlap - fitted * norm)
        wins = gain > best_gain
        best_gain = gain.where(wins, best_gain)
        best_scale = scale.where(wins, best_scale)
        best_zero = zero.where(wins, best_zero)
    return best_scale, best_zero


def _range_grids(blocks: Tensor, bits: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Grids that span the block and zero, with the two zero points nearest to centring them."""
    top = (1 << bits) - 1
    low = blocks.amin(-1, keepdim=True).clamp_(max=0)
    high = blocks.amax(-1, keepdim=True).clamp_(min=0)
    for stretch in _RANGE_STRETCHES:
        step = (high - low) / (top + stretch)
        below_centre = ((top - (high + low) / step) / 2).floor()
        yield step, below_centre.clamp(0, top)
        yield step, (below_centre + 1).clamp(0, top)


def _peak_grids(blocks: Tensor, bits: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Symmetric grids, signed so that their longer side faces the block's largest weight."""
    signed_peak = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    zero = torch.full_like(signed_peak, middle_code(bits))
    for stretch in _PEAK_STRETCHES:
        yield signed_peak / -(middle_code(bits) + stretch), zero


def _nearest_steps(blocks: Tensor, step: Tensor, zero: Tensor, bits: int) -> Tensor:
    """`code - zero` of the grid point nearest to each weight."""
    return (blocks / step).round_().clamp_(min=-zero).clamp_(max=(1 << bits) - 1 - zero)
