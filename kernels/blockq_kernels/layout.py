"""The kernels' order of a matrix. It lives in memory only; `cuda/weights.cuh` is its reader.

Sixteen rows make a strip, which is one run of bytes:

    strip    | codes: tile 0, tile 1, ... | scales | zero points | gains | left factor |

Gains are there for 8-bit activations (`folding.py`), and the left factor for a correction. FP4 has
a scale for each row in place of zero points (`e2m1.py`).
What all rows share follows the last strip: the correction's right factor and mean, or the
column order. Those and the left factor are plain row-major arrays.

A tile is 64 columns of a strip, held as the four 16 x 16 register operands that `mma` and
`wgmma` both take. K stays in its natural order, because `wgmma` reads the activations so.
Lane `4 * g + t` of a warp owns `bits` adjacent words. At 4 bits each is one operand:

    bit      28       24       20       16       12       8        4        0
    row      g + 8    g        g + 8    g        g + 8    g        g + 8    g
    column   2t + 9   2t + 9   2t + 1   2t + 1   2t + 8   2t + 8   2t       2t

So one shift and one mask leave a pair of neighbouring weights in the halves of a register.
The pairs come in this order at every width: the words' low halves are one stream of bits, and
their high halves another. At 3, 5 and 6 bits a pair may so run on into the next word.
Scales, zero points and gains also come in pairs, of row `g` and row `g + 8`:

    scales              [tile, or block if that is longer][g][block in the tile][2]
    zero points         [word][g], where a word holds the pairs of `16 / zero_bits` blocks
    gains, row scales   [g][2], in float32

Zero points, and the bytes that are FP4's scales, fill their words as codes do.

Padding decodes to exactly zero, and so do all-zero bytes.
"""

from dataclasses import dataclass, replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from blockq_kernels import e2m1
from blockq_kernels.bitstream import join_bytes, split_bytes
from blockq_kernels.format import (
    Correction,
    Fields,
    Format,
    QuantizedMatrix,
    ceil_div,
    check_tensor,
    check_type,
    from_fields,
    row_chunks,
)
from blockq_kernels.keyed import Keyed

STRIP_ROWS = 16
TILE_COLUMNS = 64
ACTIVATION_WIDTHS = (8, 16)
MOST_INT8_COLUMNS = 1 << 17  # whose products cannot overflow an INT32 accumulator


@dataclass(frozen=True)
class Layout(Keyed):
    """What it takes to read a packed matrix."""

    rows: int
    columns: int
    format: Format
    scale_dtype: torch.dtype  # also that of the correction, and of the decoded weights
    activation_bits: int = 16  # the fewest that it can multiply by

    def __post_init__(self) -> None:
        check_activation_bits(self.activation_bits)
        if self.activation_bits == 8 and self.columns > MOST_INT8_COLUMNS:
            raise ValueError(
                f"8-bit activations take at most {MOST_INT8_COLUMNS} columns, got {self.columns}"
            )
        super().__post_init__()

    @staticmethod
    def of(matrix: QuantizedMatrix) -> "Layout":
        return Layout(matrix.rows, int(matrix.columns), matrix.format, matrix.scales.dtype)

    @property
    def strips(self) -> int:
        return ceil_div(self.rows, STRIP_ROWS)

    @property
    def tiles(self) -> int:
        return ceil_div(self.columns, TILE_COLUMNS)

    @property
    def tile_blocks(self) -> int:
        """The blocks that one tile touches."""
        return ceil_div(TILE_COLUMNS, self.format.block_size)

    @property
    def blocks(self) -> int:
        """The blocks of a row that is padded to whole tiles."""
        return ceil_div(self.tiles * TILE_COLUMNS, self.format.block_size)

    @property
    def zero_bits(self) -> int:
        """A power of two, so that a tile's zero points never span two words."""
        return 1 << (self.format.bits - 1).bit_length()

    @property
    def tile_bytes(self) -> int:
        """What it takes to decode one tile: its codes, and its words of scales and zero points."""
        return sum(self._sections_of(1, self.tile_blocks))

    @property
    def section_bytes(self) -> tuple[int, int, int, int, int]:
        """The sizes of a strip's codes, scales, zero points or row scales, gains, left factor."""
        codes, scales, zeros = self._sections_of(self.tiles, self.blocks)
        floats = STRIP_ROWS * torch.float32.itemsize
        left = STRIP_ROWS * self.format.rank * self.scale_dtype.itemsize
        third = floats if self.format.is_fp4 else zeros
        return codes, scales, third, floats * (self.activation_bits == 8), left

    def _sections_of(self, tiles: int, blocks: int) -> tuple[int, int, int]:
        format = self.format
        zero_words = 0 if format.symmetric else ceil_div(blocks * self.zero_bits, 16)
        return (
            STRIP_ROWS * tiles * TILE_COLUMNS * format.bits // 8,
            STRIP_ROWS * blocks * (1 if format.is_fp4 else self.scale_dtype.itemsize),
            STRIP_ROWS * zero_words * 2,
        )

    @property
    def common_bytes(self) -> int:
        """The size of what follows the last strip."""
        if self.format.rank:
            return (self.format.rank + 1) * self.columns * self.scale_dtype.itemsize
        return self.columns * torch.int32.itemsize if self.format.reordered else 0

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the packed bytes. Every section is a whole number of memory sectors."""
        strip_bytes = sum(self.section_bytes)
        return self.strips + ceil_div(self.common_bytes, strip_bytes), strip_bytes


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """A matrix in kernel order, as made by `pack`. Its bytes may change between releases."""

    data: Tensor
    layout: Layout

    def __post_init__(self) -> None:
        check_tensor("data", self.data, self.layout.shape, (torch.uint8,), self.data.device)
        if not self.data.is_contiguous():
            raise ValueError("data must be contiguous")


def check_activation_bits(bits: object) -> None:
    if type(bits) is not int or bits not in ACTIVATION_WIDTHS:
        raise ValueError(f"activation_bits must be one of {list(ACTIVATION_WIDTHS)}, got {bits!r}")


def to_strips(matrix: QuantizedMatrix) -> Tensor:
    """The bytes of a matrix in kernel order."""
    check_type("matrix", matrix, QuantizedMatrix)
    layout = Layout.of(matrix)
    data = matrix.codes.new_empty(layout.shape)
    for rows in row_chunks(layout.rows, layout.columns, data.device, STRIP_ROWS):
        strips = _write_strips(matrix.fields(rows), layout)
        data[_strips_of(rows), : strips.shape[1]] = strips
    data[layout.strips :] = 0
    if correction := matrix.correction:
        left = F.pad(correction.left, (0, 0, 0, -layout.rows % STRIP_ROWS))
        _left_factor(data, layout).copy_(left.reshape(layout.strips, -1))
        basis_of(data, layout).copy_(torch.cat([correction.right, correction.mean[None]]))
    if matrix.column_order is not None:
        column_order_of(data, layout).copy_(matrix.column_order)
    return data


def with_gain_section(weight: PackedMatrix, gains: Tensor) -> PackedMatrix:
    """A copy of a matrix that has no gains, with these: one for each row of its strips."""
    old, new = weight.layout, replace(weight.layout, activation_bits=8)
    data, start = weight.data.new_zeros(new.shape), sum(old.section_bytes[:3])
    sections = data[: new.strips].split([start, *new.section_bytes[3:]], dim=1)
    sections[0].copy_(weight.data[: old.strips, :start])
    sections[1].copy_(_to_row_floats(gains))
    sections[2].copy_(weight.data[: old.strips, start:])
    _common(data, new).copy_(_common(weight.data, old))
    return PackedMatrix(data, new)


def gains_of(weight: PackedMatrix, rows: slice) -> Tensor:
    """The gains of a run of rows that starts on a strip."""
    section = weight.data[_strips_of(rows)].split(list(weight.layout.section_bytes), dim=1)[3]
    return _from_row_floats(section)[: rows.stop - rows.start]


def basis_of(data: Tensor, layout: Layout) -> Tensor:
    """A view of the correction's right factor, with the mean as one more row."""
    return _common(data, layout).view(layout.scale_dtype).view(-1, layout.columns)


def column_order_of(data: Tensor, layout: Layout) -> Tensor:
    return _common(data, layout).view(torch.int32)


def correction_of(weight: PackedMatrix) -> Correction | None:
    data, layout = weight.data, weight.layout
    if not layout.format.rank:
        return None
    left, basis = _left_factor(data, layout).reshape(-1, layout.format.rank), basis_of(data, layout)
    return Correction(left[: layout.rows].clone(), basis[:-1].clone(), basis[-1].clone())


def unpack(weight: PackedMatrix) -> QuantizedMatrix:
    """The inverse of `pack`. Codes past the last column come back as their zero point."""
    check_type("weight", weight, PackedMatrix)
    layout = weight.layout
    chunks = row_chunks(layout.rows, layout.columns, weight.data.device, STRIP_ROWS)
    fields = (read_rows(weight, rows) for rows in chunks)
    order = column_order_of(weight.data, layout).clone() if layout.format.reordered else None
    matrix = from_fields(fields, layout.columns, layout.format)
    return replace(matrix, correction=correction_of(weight), column_order=order)


def read_rows(weight: PackedMatrix, rows: slice) -> Fields:
    """The numbers of a run of rows that starts on a strip."""
    layout, strips = weight.layout, weight.data[_strips_of(rows)]
    count, format, height = len(strips), layout.format, rows.stop - rows.start
    code_bytes, scale_bytes, third, *_ = strips.split(list(layout.section_bytes), dim=1)

    streams = _from_words(code_bytes.unflatten(1, (layout.tiles, -1)), format.bits)
    tiles = _reorder(streams, _tile_order().argsort())
    codes = tiles.view(count, -1, STRIP_ROWS, TILE_COLUMNS).transpose(1, 2)
    codes = codes.reshape(count * STRIP_ROWS, -1)
    if format.is_fp4:
        narrow = _from_row_pairs(_pairs_from_words(scale_bytes, 8), layout.tile_blocks)[:height]
        row_scales = _from_row_floats(third)[:height]
        scales, global_scales = e2m1.widen_scales(narrow, row_scales, format.kind)
    else:
        scales = _from_row_pairs(scale_bytes.view(layout.scale_dtype), layout.tile_blocks)
        global_scales = None
    if format.symmetric:
        zeros = torch.full_like(scales, format.zero_code, dtype=torch.uint8)
    else:
        zeros = _from_row_pairs(_pairs_from_words(third, layout.zero_bits), 16 // layout.zero_bits)

    blocks = ceil_div(layout.columns, format.block_size)
    scales, zeros = scales[:height, :blocks].to(layout.scale_dtype), zeros[:height, :blocks]
    codes = _pad_with_zero_points(codes[:height], zeros, layout)
    return Fields(codes.unflatten(1, (blocks, -1)), scales, zeros, global_scales)


def _write_strips(fields: Fields, layout: Layout) -> Tensor:
    (height, blocks), format = fields.scales.shape, layout.format
    padding = (0, layout.blocks - blocks, 0, -height % STRIP_ROWS)
    codes, zeros = fields.codes, F.pad(fields.zeros, padding)
    if format.is_fp4:
        narrow, row_scales = e2m1.narrow_scales(fields.scales, fields.global_scales)
        codes = codes * (narrow[..., None] != 0)
        scales = _pairs_to_words(_to_row_pairs(F.pad(narrow, padding), layout.tile_blocks), 8)
        sections = [scales, _to_row_floats(F.pad(row_scales, padding[2:]))]
    else:
        scales = _to_row_pairs(F.pad(fields.scales, padding), layout.tile_blocks)
        sections = [scales.view(torch.uint8)]
    if not format.symmetric:
        pairs = _to_row_pairs(zeros, 16 // layout.zero_bits)
        sections.append(_pairs_to_words(pairs, layout.zero_bits))

    codes = F.pad(codes.flatten(1), (0, 0, *padding[2:]))
    codes = _pad_with_zero_points(codes, zeros, layout)[:, : layout.tiles * TILE_COLUMNS]
    tiles = codes.reshape(-1, STRIP_ROWS, layout.tiles, TILE_COLUMNS).transpose(1, 2)
    streams = _reorder(tiles, _tile_order()).view(len(tiles), layout.tiles, 2, -1)
    return torch.cat([_to_words(streams, format.bits).flatten(1), *sections], dim=1)


def _left_factor(data: Tensor, layout: Layout) -> Tensor:
    return data[: layout.strips, -layout.section_bytes[-1] :].view(layout.scale_dtype)


def _common(data: Tensor, layout: Layout) -> Tensor:
    return data[layout.strips :].view(-1)[: layout.common_bytes]


def _strips_of(rows: slice) -> slice:
    return slice(rows.start // STRIP_ROWS, ceil_div(rows.stop, STRIP_ROWS))


def _pad_with_zero_points(codes: Tensor, zeros: Tensor, layout: Layout) -> Tensor:
    """Fill out the blocks of `zeros`. Any other code could overflow FP16, and 0 * inf is NaN."""
    whole, within = divmod(layout.columns, layout.format.block_size)
    padding = zeros[:, whole:].repeat_interleave(layout.format.block_size, dim=1)[:, within:]
    return torch.cat([codes[:, : layout.columns], padding], dim=1)


@cache
def _tile_order() -> Tensor:
    """For each code of a tile's two streams, its place in the tile read row by row."""
    places = torch.arange(STRIP_ROWS * TILE_COLUMNS, device="cpu").view(2, 8, 4, 2, 4, 2)
    row_half, g, operand, column_half, t, parity = range(6)
    return places.permute(parity, g, t, operand, column_half, row_half).flatten()


def _to_words(streams: Tensor, bits: int) -> Tensor:
    """[..., 2, values] to the bytes of words, whose low halves hold the first stream."""
    low, high = join_bytes(streams, bits).view(torch.int16).unbind(-2)
    return torch.stack([low, high], -1).flatten(-2).view(torch.uint8)


def _from_words(words: Tensor, bits: int) -> Tensor:
    halves = words.view(torch.int16).unflatten(-1, (-1, 2)).unbind(-1)
    return split_bytes(torch.stack(halves, -2).view(torch.uint8), bits)


def _pairs_to_words(lines: Tensor, bits: int) -> Tensor:
    return _to_words(lines.unflatten(1, (-1, 2)).mT, bits)


def _pairs_from_words(lines: Tensor, bits: int) -> Tensor:
    return _from_words(lines, bits).mT.flatten(1)


def _reorder(lines: Tensor, order: Tensor) -> Tensor:
    """Apply `order` to every run of that many elements."""
    runs = lines.reshape(-1, len(order))
    return runs.gather(1, order.to(lines.device).expand_as(runs)).view(len(lines), -1)


def _to_row_pairs(per_block: Tensor, run: int) -> Tensor:
    """[row, block] to a line for each strip, as [run of blocks][g][block in the run][2]."""
    per_block = F.pad(per_block, (0, -per_block.shape[1] % run))
    runs = per_block.reshape(-1, 2, 8, per_block.shape[1] // run, run)
    return runs.permute(0, 3, 2, 4, 1).flatten(1)


def _from_row_pairs(lines: Tensor, run: int) -> Tensor:
    runs = lines.unflatten(1, (-1, 8, run, 2))
    return runs.permute(0, 4, 2, 1, 3).reshape(len(lines) * STRIP_ROWS, -1)


def _to_row_floats(per_row: Tensor) -> Tensor:
    return _to_row_pairs(per_row[:, None], 1).contiguous().view(torch.uint8)


def _from_row_floats(lines: Tensor) -> Tensor:
    return _from_row_pairs(lines.view(torch.float32), 1)[:, 0]
