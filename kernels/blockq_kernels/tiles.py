"""From a shape and a GPU to launch configurations, by pure functions."""

from dataclasses import dataclass

from blockq_kernels.device import Gpu
from blockq_kernels.format import ceil_div
from blockq_kernels.layout import STRIP_ROWS, TILE_COLUMNS, Layout

TOKEN_BUCKETS = (2, 8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Tiling:
    """How `cuda/matmul.cu` shares out one thread block's part of the product."""

    tokens: int  # that a block multiplies
    warp_strips: int  # strips that one warp multiplies by all those tokens
    team_warps: int  # warps that sit side by side along N and share their activations
    teams: int  # teams, which take turns along K
    stages: int  # tiles that a warp has in flight

    @property
    def rows(self) -> int:
        return self.team_warps * self.warp_strips * STRIP_ROWS

    @property
    def threads(self) -> int:
        return self.teams * self.team_warps * 32

    def shared_bytes(self, layout: Layout) -> int:
        """A team's memory holds its rings first, and its partial sums at the end."""
        grid_bytes = 32 * (layout.tile_blocks + (not layout.symmetric))
        tile_bytes = STRIP_ROWS * TILE_COLUMNS * layout.bits // 8 + grid_bytes
        stage = self.tokens * TILE_COLUMNS * 2 + self.rows // STRIP_ROWS * tile_bytes
        sums = self.tokens * (self.rows + 4) * 4
        return self.teams * ceil_div(max(self.stages * stage, sums), 128) * 128

    def blocks(self, rows: int, tokens: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(tokens, self.tokens)


def choose_tiling(layout: Layout, tokens: int, gpu: Gpu) -> Tiling:
    return Tiling(min(tokens, 64), 2 - layout.shape[0] % 2, 1 + (tokens > 16), 2, 3)


def choose_tilings(layout: Layout, gpu: Gpu) -> dict[int, Tiling]:
    return {tokens: choose_tiling(layout, tokens, gpu) for tokens in TOKEN_BUCKETS}
