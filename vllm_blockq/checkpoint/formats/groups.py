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
from vllm_blockq.checkpoint.manifest import MatrixHeader

_ANY_WIDTH = range(2, 9)
LACKING_WIDTH = 7  # which the kernels do not run


class Values(NamedTuple):
    """Scales and zero points may also be anything that broadcasts to their shape."""

    codes: Tensor  # uint8 [rows, bytes], end to end, in the model's order of columns
    scales: Tensor  # float [rows, groups]
    zeros: Tensor | None  # uint8 [rows, groups], one to a byte; ignored if symmetric


@dataclass(frozen=True)
class Grouping:
    """A matrix in which `group_size` weights of a row share a scale and a zero point.

    Codes of 7 bits are held in 8. They and their zero points move up to its middle.
    """

    rows: int
    columns: int
    group_size: int
    bits: int  # as stored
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
        format = Format(8 if bits == LACKING_WIDTH else bits, block_size, symmetric, 0, reordered)
        return cls(rows, columns, group_size, bits, format)

    @property
    def header(self) -> MatrixHeader:
        return MatrixHeader(self.rows, self.columns, self.format)

    @property
    def groups(self) -> int:
        return ceil_div(self.columns, self.group_size)

    def matrix(self, values: Values, order: Tensor | None) -> QuantizedMatrix:
        if not values.scales.isfinite().all():
            raise ValueError("its scales hold NaN or infinite values")
        codes, bits, block_size = values.codes, self.format.bits, self.format.block_size
        zero_points, lift = None, middle_code(bits) - middle_code(self.bits)
        if order is not None or lift:
            codes = torch.cat(list(self._recoded(codes, order, lift)))
        if not self.format.symmetric:
            assert values.zeros is not None
            zero_points = join_bytes(self._for_each_block(values.zeros) + lift, bits)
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

    def _recoded(self, codes: Tensor, order: Tensor | None, lift: int) -> Iterator[Tensor]:
        columns = slice(self.columns) if order is None else order
        for rows in row_chunks(self.rows, self.columns, codes.device):
            run = split_bytes(codes[rows], self.bits)[:, columns]
            yield join_bytes(run + lift, self.format.bits)

    def _for_each_block(self, of_groups: Tensor) -> Tensor:
        starts = torch.arange(0, self.columns, self.format.block_size, device=of_groups.device)
        return of_groups.expand(self.rows, self.groups).index_select(1, starts // self.group_size)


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
