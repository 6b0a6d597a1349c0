"""How a GEMM kernel shares out its work, as `cuda/gemm/tile.cuh` describes it."""

from dataclasses import dataclass

from blockq_kernels.format import ceil_div
from blockq_kernels.layout import STRIP_ROWS, TILE_COLUMNS, Layout

_SWIZZLE_BYTES = 128
_BARRIER_BYTES = 128
_LEAST_QUEUE_BYTES = 22 << 10  # a persistent CTA's: two stages of outputs, terms and barriers
TOKEN_UNIT = 32  # in which a persistent CTA fetches, multiplies and stores a tile
STEP_BYTES = 128  # of each token, in one step along K


@dataclass(frozen=True)
class Tiling:
    """An output tile of `tokens` by `rows`, which is the work of `slices` split-K slices.

    On `mma` they make up one CTA. On `wgmma` each is a CTA, and they make up a cluster.
    """

    tokens: int
    warp_strips: int  # strips that one warp multiplies by all those tokens
    slice_warps: int  # warps that sit side by side along N and share their activations
    slices: int
    stages: int  # of the pipeline
    wgmma: bool = False
    ctas_per_sm: int = 1  # whose registers must fit one SM
    least_bytes: int = 0  # of shared memory, for a CTA that keeps others away by asking for more
    activation_bits: int = 16
    is_persistent: bool = False  # whether a CTA takes one output tile after another

    @property
    def strips(self) -> int:
        return self.slice_warps * self.warp_strips

    @property
    def rows(self) -> int:
        return self.strips * STRIP_ROWS

    @property
    def cluster(self) -> int:
        return self.slices if self.wgmma else 1

    @property
    def warps(self) -> int:
        """The warps of one CTA. On `wgmma` they include the producer warpgroup."""
        return self.slice_warps + 4 if self.wgmma else self.slices * self.slice_warps

    @property
    def can_gather(self) -> bool:
        """Whether it reads tokens from anywhere. TMA cannot, and INT8 codes are made in order."""
        return not self.wgmma and self.activation_bits == 16

    @property
    def step_tiles(self) -> int:
        return STEP_BYTES * 8 // self.activation_bits // TILE_COLUMNS

    def steps(self, layout: Layout) -> int:
        return ceil_div(layout.tiles, self.step_tiles)

    def stage_bytes(self, layout: Layout) -> int:
        return self.tokens * STEP_BYTES + self.strips * self.step_tiles * layout.tile_bytes

    def shared_bytes(self, layout: Layout) -> int:
        """The shared memory of one CTA. A slice's holds its pipeline, and then its accumulators."""
        pipeline = self.stages * self.stage_bytes(layout)
        if self.is_persistent:
            row_scales = 2 * self.rows * 4 * layout.format.is_fp4  # of two tiles
            return max(pipeline + _LEAST_QUEUE_BYTES + row_scales, self.least_bytes)
        accumulators = self.tokens * (self.rows + 4) * 4
        each = ceil_div(max(pipeline, accumulators), _SWIZZLE_BYTES) * _SWIZZLE_BYTES
        return max(each + _BARRIER_BYTES if self.wgmma else self.slices * each, self.least_bytes)

    def output_tiles(self, rows: int, tokens: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(tokens, self.tokens)
