"""Launch configurations for a layer of experts, by pure functions. Tuned on an H100."""

import math
from dataclasses import replace

from blockq_kernels import wgmma_tiles
from blockq_kernels.device import Gpu
from blockq_kernels.layout import Layout
from blockq_kernels.tiling import Tiling

_MOST_DIRECT_TOKENS = 4
_MOST_TEAMS = 16


def runs_direct(tokens: int, top_k: int, experts: int) -> bool:
    """Sorting costs two launches, which pays once routes often share an expert."""
    seldom_shared = tokens <= _MOST_DIRECT_TOKENS and tokens * top_k * 4 <= experts
    return top_k <= _MOST_TEAMS and (tokens == 1 or seldom_shared)


def group_sizes(gpu: Gpu) -> tuple[int, ...]:
    return (8, 16, 32, 64, 96, 128) if gpu.has_wgmma else (8, 16, 32, 64)


def group_size(routes: int, experts: int, sizes: tuple[int, ...]) -> int:
    """Room for a busier expert than most, since a second group reads the weights again."""
    mean = routes / experts
    busy = mean + 2 * math.sqrt(mean)
    return next((size for size in sizes if busy <= size), sizes[-1])


def most_groups(routes: int, experts: int, size: int) -> int:
    """However the routes fall, no more groups than this are needed."""
    return min(routes, (routes + experts * (size - 1)) // size)


def direct_up_tiling(layout: Layout) -> Tiling:
    teams, stages = (4, 6) if layout.tiles < 64 else (8, 4)
    return Tiling(1, _warp_strips(layout), 1, teams, stages)


def direct_down_tiling(layout: Layout, top_k: int) -> Tiling:
    """Every route gets the same number of teams."""
    split = min(_MOST_TEAMS // top_k, layout.tiles)
    return Tiling(1, 1, 1, top_k * split, 4)


def grouped_tiling(layout: Layout, size: int, gpu: Gpu, gathers: bool) -> Tiling:
    if gpu.has_wgmma and size > 32:
        # Gathering tokens is slower than a bulk copy, so taller blocks share the cost.
        return wgmma_tiles.fitted(size, 2, 8 if gathers and size > 64 else 4, layout, gpu)
    # Four warps. Short blocks spread more evenly; tall ones copy each token less often.
    teams = {8: 4, 16: 2, 32: 2, 64: 1}[size]
    tiling = Tiling(size, _warp_strips(layout), 4 // teams, teams, 3)
    # Left alone, the smallest groups take just too many registers for eight to share a
    # multiprocessor once they have zero points, and the largest for three.
    has_memory_for_eight = tiling.shared_bytes(layout) <= gpu.shared_bytes_for(8)
    if size == 8 and not layout.symmetric and has_memory_for_eight:
        return replace(tiling, resident=8)
    return replace(tiling, resident=3 if gathers else 1)


def _warp_strips(layout: Layout) -> int:
    return math.gcd(2, layout.strips)
