"""The tilings of `cuda/persistent_gemm.cu`, and how a batch is cut into its tiles."""

from dataclasses import replace
from functools import lru_cache

from blockq_kernels.format import ceil_div
from blockq_kernels.heuristics.tiling import TOKEN_UNIT, Tiling
from blockq_kernels.layout import Layout
from blockq_kernels.runtime.device import Gpu

MOST_TOKENS = 256  # of a tile: `wgmma` takes no more
_SHAPE = Tiling(MOST_TOKENS, 1, 8, 1, 8, wgmma=True, is_persistent=True)

# By the activations' bits: a tile's time is that of its tokens, and of this many more.
_OVERHEAD_TOKENS = {16: 16, 8: 180}
_LEAST_TOKENS = 144  # a lower tile takes as long


def suits_linear(layout: Layout, tokens: int, gpu: Gpu) -> bool:
    """Whether it can run a linear layer, and a CTA would have a second tile to gain on."""
    can_run = gpu.has_wgmma and not layout.format.rank and layout.rows % 8 == 0
    tiles = ceil_div(tokens, MOST_TOKENS) * ceil_div(layout.rows, _SHAPE.rows)
    return can_run and tokens > MOST_TOKENS // 2 and tiles > gpu.multiprocessors


def persistent_tiling(layout: Layout, tokens: int, gpu: Gpu, activation_bits: int) -> Tiling:
    """The deepest pipeline for tiles of that many tokens. The output queue gets what is left."""
    shape = replace(_SHAPE, tokens=tokens, activation_bits=activation_bits)
    options = (replace(shape, stages=stages) for stages in range(shape.stages, 2, -1))
    deepest = next(t for t in options if t.shared_bytes(layout) <= gpu.shared_bytes)
    return replace(deepest, least_bytes=gpu.shared_bytes)


@lru_cache(maxsize=4096)
def token_tiles(tokens: int, row_tiles: int, ctas: int, activation_bits: int) -> int:
    """Into how many tiles to cut a batch. More and lower ones can fill up the last wave."""

    def cost(count: int) -> int:
        height = ceil_div(tokens, count * TOKEN_UNIT) * TOKEN_UNIT
        waves = ceil_div(count * row_tiles, ctas)
        return waves * (max(height, _LEAST_TOKENS) + _OVERHEAD_TOKENS[activation_bits])

    fewest = ceil_div(tokens, MOST_TOKENS)
    return min(range(fewest, 2 * fewest + 1), key=cost)
