"""Cutting and joining quantized matrices. What cannot be done exactly is refused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import gcd

import torch
from torch import Tensor

from blockq_kernels.format import (
    BLOCK_SIZES,
    Fields,
    Format,
    QuantizedMatrix,
    ceil_div,
    from_fields,
    row_chunks,
)

_RUN = min(BLOCK_SIZES)
_FILLER = -1


@dataclass(frozen=True, eq=False)
class Shard:
    """A range of a matrix's columns. Their product with `x` is `x[..., inputs] @ matrix.T`."""

    matrix: QuantizedMatrix
    inputs: Tensor | None = None  # int32; None if the matrix has just those columns, in order

    def has_inputs(self, inputs: Tensor | None) -> bool:
        return _are_equal(self.inputs, inputs)


def take_rows(matrix: QuantizedMatrix, rows: slice | Tensor) -> QuantizedMatrix:
    return _map_rows(matrix, lambda tensor: tensor[rows])


def pad_rows(matrix: QuantizedMatrix, count: int) -> QuantizedMatrix:
    """Add rows of zeros. Like every row, they get the mean of a correction."""
    return _map_rows(matrix, lambda rows: torch.cat([rows, rows.new_zeros(count, *rows.shape[1:])]))


def take_columns(matrix: QuantizedMatrix, start: int, stop: int) -> Shard:
    """The shard of the columns from `start` to `stop`.

    A cut inside a block gives smaller blocks, which repeat its scale and zero point.
    Where even the smallest would mix two old blocks, columns of zeros fill them up.
    """
    if not 0 <= start < stop <= matrix.columns:
        raise ValueError(f"columns {start} to {stop} are not among the {matrix.columns}")
    if stop - start == matrix.columns:
        return Shard(matrix)
    if matrix.column_order is not None or start % _RUN:
        return _with_fillers(matrix, start, stop)
    format = replace(matrix.format, block_size=gcd(start, matrix.block_size))
    cut = _recast(matrix, start, stop, format)
    return Shard(_with_correction(cut, matrix, lambda factor: factor[..., start:stop]))


def stack_shards(shards: Sequence[Shard]) -> Shard:
    if not all(shard.has_inputs(shards[0].inputs) for shard in shards):
        raise ValueError("matrices with different column orders cannot be stacked")
    return Shard(stack([shard.matrix for shard in shards]), shards[0].inputs)


def stacked_format(formats: Sequence[Format]) -> Format:
    """The format that holds all of these exactly: the widest codes, in the smallest blocks."""
    if len(kinds := sorted({format.kind for format in formats})) > 1:
        raise ValueError(f"matrices of {' and '.join(kinds)} codes cannot be stacked")
    bits, block_size = max(f.bits for f in formats), min(f.block_size for f in formats)
    symmetric = all(format.symmetric and format.bits == bits for format in formats)
    return replace(formats[0], bits=bits, block_size=block_size, symmetric=symmetric)


def stack(parts: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """One matrix under another, in their `stacked_format`."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if len({(part.columns, part.scales.dtype) for part in parts}) > 1:
        raise ValueError("matrices that differ in columns or in type cannot be stacked")
    if any(part.correction for part in parts):
        raise ValueError("a matrix with a correction cannot be stacked")
    if not all(_are_equal(part.column_order, first.column_order) for part in parts):
        raise ValueError("matrices with different column orders cannot be stacked")
    format = stacked_format([part.format for part in parts])
    parts = [_recast(part, 0, part.columns, format) for part in parts]
    zero_points = [part.zero_points for part in parts if part.zero_points is not None]
    global_scales = [part.global_scales for part in parts if part.global_scales is not None]
    return replace(
        parts[0],
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zero_points=torch.cat(zero_points) if zero_points else None,
        column_order=first.column_order,
        global_scales=torch.cat(global_scales) if global_scales else None,
    )


def _map_rows(matrix: QuantizedMatrix, change: Callable[[Tensor], Tensor]) -> QuantizedMatrix:
    correction = matrix.correction
    return replace(
        matrix,
        codes=change(matrix.codes),
        scales=change(matrix.scales),
        zero_points=None if matrix.zero_points is None else change(matrix.zero_points),
        correction=correction and replace(correction, left=change(correction.left)),
        global_scales=None if matrix.global_scales is None else change(matrix.global_scales),
    )


def _recast(matrix: QuantizedMatrix, start: int, stop: int, format: Format) -> QuantizedMatrix:
    """The same codes of some columns, in a format whose every block lies within an old one."""
    if (stop - start, format) == (matrix.columns, matrix.format):
        return matrix
    block_size = format.block_size
    old_blocks = torch.arange(start, stop, block_size, device=matrix.device) // matrix.block_size

    def recut(rows: slice) -> Fields:
        old = matrix.fields(rows)
        codes = old.codes.flatten(1).narrow(1, start, len(old_blocks) * block_size)
        blocks = codes.unflatten(1, (-1, block_size))
        return Fields(
            blocks, old.scales[:, old_blocks], old.zeros[:, old_blocks], old.global_scales
        )

    chunks = map(recut, row_chunks(matrix.rows, matrix.columns, matrix.device))
    return from_fields(chunks, stop - start, format)


def _with_fillers(matrix: QuantizedMatrix, start: int, stop: int) -> Shard:
    order = matrix.column_order
    # Without an order, matrices of any block size get the same fillers, and so can be stacked.
    group_size = _RUN if order is None else matrix.block_size
    if order is None:
        order = torch.arange(matrix.columns, dtype=torch.int32, device=matrix.device)
    sources = _in_whole_runs(((start <= order) & (order < stop)).nonzero()[:, 0], group_size)
    is_filler, sources = sources == _FILLER, sources.clamp(min=0)
    old_blocks = sources[::_RUN] // matrix.block_size

    def regroup(rows: slice) -> Fields:
        old = matrix.fields(rows)
        codes, zeros = old.codes.flatten(1)[:, sources.view(-1, _RUN)], old.zeros[:, old_blocks]
        codes = torch.where(is_filler.view(-1, _RUN), zeros[..., None], codes)
        return Fields(codes, old.scales[:, old_blocks], zeros, old.global_scales)

    chunks = map(regroup, row_chunks(matrix.rows, matrix.columns, matrix.device))
    cut = from_fields(chunks, len(sources), replace(matrix.format, block_size=_RUN))
    cut = _with_correction(cut, matrix, lambda factor: factor[..., sources] * ~is_filler)
    return Shard(cut, (order[sources] - start).masked_fill(is_filler, 0))


def _in_whole_runs(columns: Tensor, group_size: int) -> Tensor:
    """Rising columns, with fillers after each group's so that no run of 16 holds two groups'."""
    _, counts = (columns // group_size).unique_consecutive(return_counts=True)
    fillers = -counts % _RUN
    places = (fillers.cumsum(0) - fillers).repeat_interleave(counts)
    places += torch.arange(len(columns), device=columns.device)
    # Each width has kernels of its own, so layers of one shape are given few widths among them.
    step = max(_RUN, 1 << len(columns).bit_length() >> 5)
    spread = columns.new_full([ceil_div(int(places[-1]) + 1, step) * step], _FILLER)
    return spread.index_copy(0, places, columns)


def _with_correction(
    cut: QuantizedMatrix, whole: QuantizedMatrix, take: Callable[[Tensor], Tensor]
) -> QuantizedMatrix:
    if not (correction := whole.correction):
        return cut
    right, mean = take(correction.right), take(correction.mean)
    return replace(cut, correction=replace(correction, right=right, mean=mean))


def _are_equal(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)
