// One output tile of the GEMM x * weights^T: kTokens tokens by kRows rows.
//
// A GEMM kernel is compiled after `mainloop_sm80.cuh` or `mainloop_sm90.cuh`. This is what they
// share, and each also defines
//
//     Mainloop              call `prologue`, then `run` or `run_for`, and then read `accumulators`
//     Input                 what a kernel takes for x: a pointer, or a TMA tensor map
//     output_tile_index()   which output tile this CTA works on
//     epilogue_thread()     this thread's place among the kEpilogueThreads that write that tile
//     kSpan                 how many neighbouring rows an epilogue thread should take at once
//     kHasSpareRegisters    whether the epilogue's inputs may be loaded ahead of `run`
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/pipeline.cuh"

constexpr int kSliceThreads = kSliceWarps * 32;
constexpr int kRows = kSliceWarps * kWarpStrips * kStripRows;
constexpr int kAccStride = kRows + 4;  // spreads a warp's accumulators over all 32 banks

static_assert(kScaleType == kActivationType, "weights are decoded to the type of the scales");
static_assert(!kGateStrips || kRows % 32 == 0, "a CTA has whole pairs of gate and up strips");

// Holds the pipelines, and at the end the FP32 accumulators as [token][row].
extern __shared__ __align__(1024) char shared[];

// Both instructions leave a lane with rows g and g + 8 of tokens 2t and 2t + 1 of every eight.
template <int kGroups>
__device__ inline void store_accumulators(float* target, u32 warp,
                                          const Accumulator (&acc)[kWarpStrips][kGroups][4],
                                          const WarpRows& rows) {
  const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float* own = target + 2 * t * kAccStride + warp * kWarpStrips * kStripRows + g;
#pragma unroll
  for (int s = 0; s < kWarpStrips; ++s) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = group * 8 + i % 2, row = s * kStripRows + i / 2 * 8;
        if (kTokens >= 8 || 2 * t + token < kTokens)
          own[token * kAccStride + row] = acc[s][group][i] * row_scale(rows[s], i / 2);
      }
    }
  }
}

// Rasterization. Tiles that read the same weights are neighbours, so that L2 serves all but the
// first. With kRasterGroup, only that many are, so that their activations stay in L2 for every row.
struct OutputTile {
  u32 token_tile, first_row;

  __device__ OutputTile(u32 index, u32 token_tiles, i64 rows) {
    u32 earlier = 0;
    if (kRasterGroup && token_tiles > kRasterGroup) {
      const u32 group_tiles = kRasterGroup * ceil_div(rows, kRows);
      earlier = index / group_tiles * kRasterGroup;
      index %= group_tiles;
      token_tiles = min(kRasterGroup, token_tiles - earlier);
    }
    token_tile = earlier + index % token_tiles;
    first_row = index / token_tiles * kRows;
  }
};
