"""FP8 weights, which are decoded as they are read, and then quantized like a float model's.

    weight        [N, K]         E4M3 or E5M2, or a stack of experts under its own name
    weight_scale  one a tile     also weight_scale_inv, which multiplies all the same

A tile is the whole matrix, a row or a block. A scale of one byte is a power of two (E8M0).
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from blockq_kernels.format import FLOAT_TYPES, ceil_div, row_chunks
from vllm_blockq.checkpoint.folder import Decoder, Folder
from vllm_blockq.checkpoint.formats.settings import carrying_over, whole_number

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_SCALE_TYPES = (*FLOAT_TYPES, torch.float8_e8m0fnu, torch.uint8)
_E4M3_NAN = 0x7F
_SCALE_ENDINGS = ("_scale", "_scale_inv", "_weight_scale")


class Tile(NamedTuple):
    """The weights that share a scale. None is the whole side."""

    height: int | None
    width: int | None

    @classmethod
    def parse(cls, key: str, sides: object) -> Self:
        if not isinstance(sides, list) or len(sides) != 2:
            raise ValueError(f"its {key} is not a height and a width")
        return cls(*(whole_number(key, side, 1) for side in sides))

    def within(self, rows: int, columns: int) -> tuple[int, int]:
        return min(self.height or rows, rows), min(self.width or columns, columns)

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        height, width = self.within(rows, columns)
        return ceil_div(rows, height), ceil_div(columns, width)

    def __str__(self) -> str:
        return {TENSOR: "tensor", ROW: "row"}.get(self, f"{self.height} x {self.width} block")


TENSOR, ROW, MX_BLOCK = Tile(None, None), Tile(1, None), Tile(1, 32)


@dataclass(frozen=True)
class _Fp8Weight(Decoder):
    folder: Folder
    tile: Tile

    def decode(self, codes: Tensor) -> Tensor:
        rows, columns = codes.shape[-2:]
        height, width = self.tile.within(rows, columns)
        scales = self.folder.read(self.scales)
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        matrices = codes.view(-1, rows, columns)
        grids = scales.float().to(codes.device).view(-1, *self.tile.grid(rows, columns))
        floats = torch.empty_like(matrices, dtype=self.dtype)
        for matrix, grid, out in zip(
            matrices, grids.expand(len(matrices), -1, -1), floats, strict=True
        ):
            for run in row_chunks(rows, columns, codes.device):
                own = grid[torch.arange(run.start, run.stop, device=codes.device) // height]
                tiles = F.pad(_widened(matrix[run]), (0, -columns % width)).unflatten(
                    1, (-1, width)
                )
                out[run] = tiles.mul_(own[..., None]).flatten(1)[:, :columns]
        return floats.view(codes.shape)


def _widened(codes: Tensor) -> Tensor:
    """Cast to float32. A CPU casts E4M3 one value at a time, and shifts many."""
    bits = codes.view(torch.int8)
    if codes.dtype != torch.float8_e4m3fn or bits.bitwise_and(_E4M3_NAN).max() == _E4M3_NAN:
        return codes.float()
    # Float16 has one more bit of exponent, which the shift fills with a copy of the sign.
    halves = bits.short().mul_(1 << 7).bitwise_and_(~(1 << 14)).view(torch.float16)
    return halves.float().mul_(1 << 8)


def fp8_weights(folder: Folder, tiles_of: Callable[[str], Collection[Tile]]) -> dict[str, Decoder]:
    """Check each FP8 tensor's scales against the tiles that the settings allow for its module."""
    coded = [
        name
        for name, header in folder.headers.items()
        if header.dtype in FP8_TYPES and not name.endswith("weight_scale")  # which is NVFP4's
    ]
    weights: dict[str, Decoder] = {}
    dtype = _model_dtype(folder)
    for tensor in coded:
        with carrying_over(tensor):
            scales = _scales_of(folder, tensor)
            tile = _fitting_tile(folder, tensor, scales, tiles_of(tensor.rpartition(".")[0]))
        weights[tensor] = _Fp8Weight(dtype, scales, folder, tile)
    return weights


def _model_dtype(folder: Folder) -> torch.dtype:
    """Take the type of the largest weight that is left in float, as the embedding usually is."""
    floats = (
        (header.nbytes, FLOAT_TYPES.index(header.dtype))
        for name, header in folder.headers.items()
        if name.endswith(".weight") and header.dtype in FLOAT_TYPES
    )
    return FLOAT_TYPES[max(floats, default=(0, 0))[1]]


def _scales_of(folder: Folder, tensor: str) -> str:
    found = [tensor + ending for ending in _SCALE_ENDINGS if tensor + ending in folder.headers]
    if len(found) != 1:
        raise ValueError(f"it is in FP8, and has {len(found) or 'no'} tensors of scales")
    if (dtype := folder.headers[found[0]].dtype) not in _SCALE_TYPES:
        raise ValueError(f"its scales are {dtype}")
    return found[0]


def _fitting_tile(folder: Folder, tensor: str, scales: str, tiles: Collection[Tile]) -> Tile:
    shape, stored = folder.headers[tensor].shape, folder.headers[scales].shape
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(f"it has the shape {list(shape)}, and FP8 is for matrices")
    if not tiles:
        raise ValueError("it is in FP8, and its settings do not say so")
    if TENSOR in tiles and tensor.endswith(".gate_up_proj") and len(shape) == 3:
        tiles = [*tiles, Tile(ceil_div(shape[1], 2), None)]  # the gate is a tensor, and up another
    fitting = {tile.within(*shape[-2:]): tile for tile in tiles if stored in _shapes(tile, shape)}
    if len(fitting) != 1:
        raise ValueError(
            f"its settings give a scale for each {' or '.join(map(str, dict.fromkeys(tiles)))}, "
            f"and {'several' if fitting else 'none'} of those fit weights of shape {list(shape)} "
            f"with scales of shape {list(stored)}"
        )
    return fitting.popitem()[1]


def _shapes(tile: Tile, weights: tuple[int, ...]) -> list[tuple[int, ...]]:
    """List the shapes in which the tools store the scales of these weights."""
    experts, (down, across) = weights[:-2], tile.grid(*weights[-2:])
    shapes = [(*experts, down, across), (*experts, down, 1, across, 1)]
    if across == 1:
        shapes.append((*experts, down))
    return [*shapes, experts, (), (1,)] if down == across == 1 else shapes
