"""MXFP4 and NVFP4. Twice an E2M1 value is a whole number, so each weight becomes an 8-bit code.

    codes         [N, K / 2]      E2M1, the even column in the low half of a byte
    scales        [N, K / block]  powers of two (E8M0) for blocks of 32, or E4M3 for blocks of 16
    global scale  one number      in NVFP4 alone

A block's scale takes in the global one, and the factor of a half.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from blockq_kernels.format import middle_code
from vllm_blockq.checkpoint.formats.groups import Grouping, Values
from vllm_blockq.checkpoint.formats.parts import Parts

_BITS = 8
_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)  # by the three bits below the sign


@dataclass(frozen=True)
class Fp4:
    """A tool's suffixes for the tensors of a module."""

    codes: str
    scales: str
    global_scale: str | None = None
    divides: bool = False  # by the global scale

    @property
    def block_size(self) -> int:
        return 16 if self.global_scale else 32

    def __str__(self) -> str:
        return "NVFP4" if self.global_scale else "MXFP4"

    def grouping(self, parts: Parts) -> Grouping:
        if unknown := parts.tensors.keys() - {self.codes, self.scales, self.global_scale}:
            raise ValueError(f"it is in {self}, and has a {min(unknown)}")
        rows, blocks = parts.sides(self.scales)
        types = [torch.float8_e4m3fn] if self.global_scale else [torch.uint8, torch.float8_e8m0fnu]
        parts.require(self.scales, (rows, blocks), types)
        by_block, flat = (rows, blocks, self.block_size // 2), (rows, blocks * self.block_size // 2)
        is_flat = len(parts.header(self.codes).shape) == 2
        parts.require(self.codes, flat if is_flat else by_block, [torch.uint8])
        if self.global_scale:
            is_scalar = not parts.header(self.global_scale).shape
            parts.require(self.global_scale, () if is_scalar else (1,), [torch.float32])
        return Grouping.of(rows, blocks * self.block_size, _BITS, self.block_size, symmetric=True)

    def values(self, parts: Parts, grouping: Grouping) -> Values:
        scales = parts.read(self.scales)
        if self.global_scale:
            if not 0 < (factor := parts.read(self.global_scale)) < torch.inf:
                raise ValueError(f"its {self.global_scale} is {float(factor)}")
            scales = scales.float() / factor if self.divides else scales.float() * factor
        else:
            scales = scales.view(torch.float8_e8m0fnu).bfloat16()
        return Values(_widened(parts.read(self.codes)), scales / 2, None)


def _widened(packed: Tensor) -> Tensor:
    """Look up both halves of each byte at once."""
    steps = torch.tensor([sign * step for sign in (1, -1) for step in _DOUBLED])
    codes = (steps + middle_code(_BITS)).to(torch.uint8)
    pairs = torch.cartesian_prod(codes, codes).flip(1).view(torch.int16).flatten()
    return pairs.index_select(0, packed.flatten().int()).view(torch.uint8).view(len(packed), -1)
