"""Launch configurations for a layer of experts, by pure functions. Tuned on an H100."""

import math
from dataclasses import replace

from blockq_kernels.experts import ExpertsLayout
from blockq_kernels.heuristics.linear import fitted_wgmma
from blockq_kernels.heuristics.persistent import MOST_TOKENS, persistent_tiling
from blockq_kernels.heuristics.tiling import Tiling
from blockq_kernels.layout import Layout
from blockq_kernels.runtime.device import Gpu

_MOST_DIRECT_TOKENS = 4
_MOST_SLICES = 16
_SHORT_TILES = {8: 16, 16: 32, 32: 32}  # by group size: up to here, half the split-K is faster
_MOST_16_BIT_GROUP = 32  # up to here decoding sets the time, as in a linear layer

Step = tuple[str, int]  # a kernel's name, and the routes in its groups: 1 where there are none


def choose_tilings(
    layout: ExpertsLayout, gpu: Gpu, activation_bits: int = 16
) -> dict[Step, Tiling]:
    """A tiling for each GEMM that the layer can need at that width."""
    tilings = {}
    if activation_bits == 16 and runs_direct(1, layout.top_k, 1):
        tilings["moe_up", 1] = direct_up_tiling(layout.up)
        tilings["moe_down_sum", 1] = direct_down_tiling(layout.down, layout.top_k)
    for size in group_sizes(gpu, activation_bits):
        for name, matrix in (("moe_up", layout.up), ("moe_down", layout.down)):
            is_up = name == "moe_up"
            tilings[name, size] = grouped_tiling(matrix, size, gpu, is_up, activation_bits)
    return tilings


def multiplies_in_int8(routes: int, experts: int) -> bool:
    """Whether a layer that allows 8-bit activations uses them. It is the same on every device."""
    return _busy_expert(routes, experts) > _MOST_16_BIT_GROUP


def runs_direct(tokens: int, top_k: int, experts: int) -> bool:
    """Whether to skip the sort, whose two launches pay once routes often share an expert."""
    seldom_shared = tokens <= _MOST_DIRECT_TOKENS and tokens * top_k * 4 <= experts
    return top_k <= _MOST_SLICES and (tokens == 1 or seldom_shared)


def group_sizes(gpu: Gpu, activation_bits: int = 16) -> tuple[int, ...]:
    if activation_bits == 8:
        return (128, MOST_TOKENS) if gpu.has_wgmma else (64,)
    return (8, 16, 32, 64, 96, 128, 160, MOST_TOKENS) if gpu.has_wgmma else (8, 16, 32, 64)


def group_size(routes: int, experts: int, sizes: tuple[int, ...]) -> int:
    """The least size that holds a busier expert than most in the fewest groups.

    Every further group reads the weights again.
    """
    busy = _busy_expert(routes, experts)
    share = busy / math.ceil(busy / sizes[-1])
    return next(size for size in sizes if share <= size)


def most_groups(routes: int, experts: int, size: int) -> int:
    """The most groups that are needed, however the routes fall."""
    return min(routes, (routes + experts * (size - 1)) // size)


def direct_up_tiling(layout: Layout) -> Tiling:
    slices, stages = (4, 6) if layout.tiles < 64 else (8, 4)
    # Longer rows on as few slices spread more evenly in single strips.
    return Tiling(1, 1 if 32 < layout.tiles < 64 else _warp_strips(layout), 1, slices, stages)


def direct_down_tiling(layout: Layout, top_k: int) -> Tiling:
    """The tiling of `moe_down_sum`, in which every route gets as many split-K slices."""
    split = min(_MOST_SLICES // top_k, layout.tiles)
    return Tiling(1, 1, 1, top_k * split, 4)


def grouped_tiling(
    layout: Layout, size: int, gpu: Gpu, is_up: bool, activation_bits: int = 16
) -> Tiling:
    # The persistent GEMM writes 16 bits, which a part of the sum has only in INT8.
    if gpu.has_wgmma and (activation_bits == 8 or (is_up and size == MOST_TOKENS)):
        return persistent_tiling(layout, size, gpu, activation_bits)
    if gpu.has_wgmma and size > 32:
        most_for_two_strips = 128 if layout.format.bits == 8 else 160  # past which registers spill
        warp_strips = 2 if size <= most_for_two_strips else 1
        return fitted_wgmma(size, warp_strips, 8 if size > 128 else 4, layout, gpu)
    # Four warps. Short tiles spread more evenly; tall ones copy each token less often.
    slices = {8: 4, 16: 2, 32: 2, 64: 1}[size]
    tiling = Tiling(size, _warp_strips(layout), 4 // slices, slices, 3)
    if activation_bits == 8:
        return replace(tiling, activation_bits=8)
    if size in _SHORT_TILES and layout.tiles <= _SHORT_TILES[size]:
        return replace(tiling, slice_warps=2 * tiling.slice_warps, slices=slices // 2, stages=4)
    # Left alone, the smallest groups take just too many registers for eight to share an
    # SM once they have zero points, and the largest for three.
    has_memory_for_eight = tiling.shared_bytes(layout) <= gpu.shared_bytes_for(8)
    if size == 8 and not layout.format.symmetric and has_memory_for_eight:
        return replace(tiling, ctas_per_sm=8)
    return replace(tiling, ctas_per_sm=3 if is_up else 1)


def _busy_expert(routes: int, experts: int) -> float:
    """The routes of an expert that gets more than most."""
    mean = routes / experts
    return mean + 2 * math.sqrt(mean)


def _warp_strips(layout: Layout) -> int:
    return math.gcd(2, layout.strips)
