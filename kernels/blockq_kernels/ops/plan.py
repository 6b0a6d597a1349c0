"""Every kernel that one shape of matrix can need, compiled and loaded at once."""

from dataclasses import dataclass
from functools import cache

import torch

from blockq_kernels import jit
from blockq_kernels.device import describe, require_supported
from blockq_kernels.layout import Layout
from blockq_kernels.tiles import Tiling, choose_tilings

GATHER_ROWS = 8  # one for each warp
GATHER_COLUMNS = 1024


@dataclass(frozen=True)
class Plan:
    gather: jit.Kernel
    matmuls: tuple[tuple[int, Tiling, jit.Kernel], ...]  # by the most tokens that each serves


@cache
def plan_for(layout: Layout, index: int) -> Plan:
    buckets, tilings = zip(*choose_tilings(layout, describe(index)).items(), strict=True)
    variants = [gather_variant(layout), *(matmul_variant(layout, tiling) for tiling in tilings)]
    gather, *matmuls = load_kernels(variants, layout.dtype, index)
    # cuBLAS makes its handle on first use, which it cannot do under capture.
    square = torch.zeros(16, 16, dtype=layout.dtype, device=torch.device("cuda", index))
    torch.mm(square, square)
    return Plan(gather, tuple(zip(buckets, tilings, matmuls, strict=True)))


def load_kernels(variants: list[jit.Variant], dtype: torch.dtype, index: int) -> list[jit.Kernel]:
    require_supported(describe(index).capability, dtype)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("call `pack` on this GPU before capturing a graph: it loads the kernels")
    return jit.load(variants, index)


def matmul_variant(layout: Layout, tiling: Tiling) -> jit.Variant:
    return product_variant("matmul", layout, tiling)


def product_variant(
    name: str, layout: Layout, tiling: Tiling, more: jit.Constants = ()
) -> jit.Variant:
    """A kernel that is built on `cuda/product.cuh`."""
    shared_bytes = tiling.shared_bytes(layout)
    constants = (
        *_layout_constants(layout),
        ("kTokens", tiling.tokens),
        ("kWarpStrips", tiling.warp_strips),
        ("kTeamWarps", tiling.team_warps),
        ("kTeams", tiling.teams),
        ("kStages", tiling.stages),
        ("kSharedBytes", shared_bytes),
    )
    return jit.Variant(name, constants + more, tiling.warps * 32, shared_bytes)


def gather_variant(layout: Layout) -> jit.Variant:
    block = (("kBlockRows", GATHER_ROWS), ("kBlockColumns", GATHER_COLUMNS))
    return jit.Variant("gather", (*_layout_constants(layout), *block), GATHER_ROWS * 32)


def _layout_constants(layout: Layout) -> jit.Constants:
    """The row count is left to run time, so that matrices of one width share kernels."""
    return (
        ("kColumns", layout.columns),
        ("kBits", layout.bits),
        ("kBlockSize", layout.block_size),
        ("kSymmetric", layout.symmetric),
        ("kBfloat16", layout.dtype == torch.bfloat16),
        ("kStripBytes", layout.shape[1]),
    )
