"""MXFP4 and NVFP4, whose codes and scales carry over as they are.

codes         [N, K / 2]      E2M1, the even column in the low half of a byte
scales        [N, K / block]  powers of two (E8M0) for blocks of 32, or E4M3 for blocks of 16
global scale  one number      in NVFP4 alone
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from blockq_kernels.e2m1 import SCALE_TYPES
from blockq_kernels.format import Format, QuantizedMatrix
from vllm_blockq.checkpoint.formats.parts import Parts
from vllm_blockq.checkpoint.manifest import MatrixHeader

MXFP4, NVFP4 = Format.fp4("mxfp4"), Format.fp4("nvfp4")


@dataclass(frozen=True)
class Fp4:
    """A tool's suffixes for the tensors of a module."""

    codes: str
    scales: str
    global_scale: str | None = None
    divides: bool = False  # by the global scale

    def header(self, parts: Parts) -> MatrixHeader:
        """Check the module's tensors, without reading them."""
        format = NVFP4 if self.global_scale else MXFP4
        if unknown := parts.tensors.keys() - {self.codes, self.scales, self.global_scale}:
            raise ValueError(f"it is in {format.kind.upper()}, and has a {min(unknown)}")
        (rows, blocks), block_bytes = parts.sides(self.scales), format.block_size // 2
        types = [SCALE_TYPES[format.kind]]
        parts.require(
            self.scales, (rows, blocks), types if self.global_scale else [torch.uint8, *types]
        )
        by_block, flat = (rows, blocks, block_bytes), (rows, blocks * block_bytes)
        is_flat = len(parts.header(self.codes).shape) == 2
        parts.require(self.codes, flat if is_flat else by_block, [torch.uint8])
        if self.global_scale:
            is_scalar = not parts.header(self.global_scale).shape
            parts.require(self.global_scale, () if is_scalar else (1,), [torch.float32])
        return MatrixHeader(rows, blocks * format.block_size, format)

    def matrix(self, parts: Parts) -> QuantizedMatrix:
        factor = None
        if self.global_scale:
            stored = parts.read(self.global_scale)
            factor = stored.reciprocal() if self.divides else stored
            if not 0 < factor < torch.inf:
                raise ValueError(f"its {self.global_scale} is {float(stored)}")
        return fp4_matrix(
            self.header(parts), parts.read(self.codes), parts.read(self.scales), factor
        )


def fp4_matrix(
    module: MatrixHeader, codes: Tensor, scales: Tensor, global_scale: Tensor | None
) -> QuantizedMatrix:
    """The scales are bytes, and become bfloat16, which holds either kind. A host casts them on."""
    format = module.format
    scales = scales.view(SCALE_TYPES[format.kind]).bfloat16()
    if not scales.min() >= 0:
        raise ValueError("its scales hold NaN or negative values")
    return QuantizedMatrix(
        codes.view(*scales.shape, -1),
        scales,
        columns=module.columns,
        block_size=format.block_size,
        kind=format.kind,
        global_scales=None if global_scale is None else global_scale.repeat(module.rows),
    )
