"""Integer codes with a scale for each group of any size, as a `QuantizedMatrix`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from reprlib import repr as brief
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from blockq_kernels.bitstream import join_bytes, split_bytes
from blockq_kernels.format import (
    BLOCK_SIZES,
    Format,
    QuantizedMatrix,
    ceil_div,
    middle_code,
    row_chunks,
)
from blockq_kernels.slicing import stacked_format
from vllm_blockq.checkpoint.formats.words import held_width
from vllm_blockq.checkpoint.manifest import MatrixHeader

_ANY_WIDTH = range(2, 9)


class Values(NamedTuple):
    """Scales and zero points may also be anything that broadcasts to their shape."""

    codes: Tensor  # uint8 [rows, bytes] at the held width, in the model's order of columns
    scales: Tensor  # float [rows, groups]
    zeros: Tensor | None  # uint8 [rows, groups], one to a byte; ignored if symmetric


@dataclass(frozen=True)
class Grouping:
    """A matrix in which `group_size` weights of a row share a scale and a zero point.

    A width that the kernels lack is held in the next. That has room for any code less any zero
    point, so it needs no zero points of its own.
    """

    rows: int
    columns: int
    group_size: int
    bits: int  # as stored
    symmetric: bool  # as stored
    format: Format  # as held

    @classmethod
    def of(
        cls,
        rows: int,
        columns: int,
        bits: int,
        group_size: int,
        symmetric: bool,
        reordered: bool = False,
    ) -> Self:
        """Check another tool's settings. Under act-order, a group's columns are scattered."""
        require_width(bits)
        if min(rows, columns) < 1:
            raise ValueError("it is empty")
        least = min(BLOCK_SIZES)
        if group_size < 1 or (group_size < columns and group_size % least):
            raise ValueError(
                f"it has groups of {group_size}, and blockq needs a multiple of {least}"
            )
        # The largest that divides a group, so that no block spans two and rows need no padding.
        span = min(group_size, columns)
        block_size = max((size for size in BLOCK_SIZES if span % size == 0), default=least)
        held = held_width(bits)
        format = Format(held, block_size, symmetric or held > bits, 0, reordered)
        return cls(rows, columns, group_size, bits, symmetric, format)

    @property
    def groups(self) -> int:
        return ceil_div(self.columns, self.group_size)

    def matrix(self, values: Values, order: Tensor | None) -> QuantizedMatrix:
        if not values.scales.isfinite().all():
            raise ValueError("its scales hold NaN or infinite values")
        codes, bits, block_size = values.codes, self.format.bits, self.format.block_size
        if order is not None or bits > self.bits:
            codes = torch.cat(list(self._recoded(values, order)))
        zero_points = None if self.format.symmetric else join_bytes(self._zeros(values), bits)
        scales = self._for_each_block(values.scales)
        row_bytes = scales.shape[1] * block_size * bits // 8
        return QuantizedMatrix(
            F.pad(codes, (0, row_bytes - codes.shape[1])).reshape(*scales.shape, -1),
            scales,
            zero_points,
            columns=self.columns,
            bits=bits,
            block_size=block_size,
            column_order=order,
        )

    def _recoded(self, values: Values, order: Tensor | None) -> Iterator[Tensor]:
        """Sort the columns, and centre the codes of a widened matrix, in runs of rows."""
        bits, block_size = self.format.bits, self.format.block_size
        shifts = middle_code(bits) - self._zeros(values) if bits > self.bits else None
        for rows in row_chunks(self.rows, self.columns, values.codes.device):
            run = split_bytes(values.codes[rows], bits)[:, : self.columns]
            if order is not None:
                run = run.index_select(1, order)
            if shifts is not None:
                run = run + shifts[rows].repeat_interleave(block_size, 1)[:, : self.columns]
            yield join_bytes(run, bits)

    def _zeros(self, values: Values) -> Tensor:
        """Give each block's stored zero point."""
        if self.symmetric:
            return self._for_each_block(values.codes.new_full((1,), middle_code(self.bits)))
        assert values.zeros is not None
        return self._for_each_block(values.zeros)

    def _for_each_block(self, of_groups: Tensor) -> Tensor:
        starts = torch.arange(0, self.columns, self.format.block_size, device=of_groups.device)
        return of_groups.expand(self.rows, self.groups).index_select(1, starts // self.group_size)


def stacked_header(groupings: Sequence[Grouping]) -> MatrixHeader:
    """Describe what `stack` makes of their matrices."""
    format = stacked_format([grouping.format for grouping in groupings])
    return MatrixHeader(sum(grouping.rows for grouping in groupings), groupings[0].columns, format)


def require_width(bits: object, widths: Sequence[int] = _ANY_WIDTH) -> None:
    if type(bits) is not int or bits not in widths:
        choices = f"{', '.join(map(str, widths[:-1]))} or {widths[-1]}"
        raise ValueError(f"it has codes of {brief(bits)} bits, and blockq reads {choices} there")


def is_reordered(group_index: Tensor, group_size: int) -> bool:
    in_order = torch.arange(len(group_index), device=group_index.device) // group_size
    if (group_index == in_order).all():
        return False
    if (group_index.sort().values != in_order).any():
        raise ValueError(f"its g_idx does not give each group {group_size} columns")
    return True
