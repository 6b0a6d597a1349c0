// The warp-specialized main loop on Hopper's `wgmma`. `tile.cuh` describes its interface.
//
// kSliceWarps consumer warps multiply, as `wgmma.cuh` has it. Two warps of the producer warpgroup
// fill the pipeline. The tokens come by TMA, which pads them with zeros and needs them in order:
//
//     weights' warp --+                        +--> warp 0: kWarpStrips strips, all tokens
//                     +--> full | stage | -----+--> warp 1: the next strips
//     tokens' warp ---+              empty <---+    ...
//
// Split-K: each of a cluster's kSlices CTAs takes a run of K, and the epilogue adds their
// accumulators in a fixed order, through distributed shared memory.
#pragma once

#include "gemm/wgmma.cuh"

constexpr int kEpilogueThreads = kSlices * kSliceThreads;
constexpr int kSpan = 4;
constexpr bool kHasSpareRegisters = false;

using Budget = Registers<40>;
using Input = TensorMap;

static_assert(kPipelineBarriersAt >= kPipelineBytes, "the pipeline fits");
static_assert(kPipelineBarriersAt >= kTokens * kAccStride * 4, "the accumulators fit");

__device__ inline u32 output_tile_index() { return blockIdx.x / kSlices; }
__device__ inline u32 slice() { return blockIdx.x % kSlices; }
__device__ inline u32 epilogue_thread() { return slice() * kSliceThreads + threadIdx.x; }

struct Mainloop {
  u32 warp;  // from a shuffle, which tells the compiler that the whole warp agrees
  int first_step, steps, strips;
  Weights weights;
  const Input& x;
  int first_token;
  WarpRows own_rows;

  template <typename RowOf>
  __device__ Mainloop(const char* matrix, i64 rows, u32 first_row, const Input& x, int,
                      RowOf row_of)
      : warp(__shfl_sync(0xffffffff, threadIdx.x / 32, 0)),
        first_step(slice() * kSteps / kSlices),
        steps((slice() + 1) * kSteps / kSlices - first_step),
        strips(ceil_div(min(int(rows - first_row), kRows), kStripRows)),
        weights(shared_start() + kWeightsAt,
                matrix + i64(strip_place(first_row / kStripRows)) * kStripBytes,
                first_step * kStepTiles, warp * kWarpStrips),
        x(x),
        first_token(row_of(0)) {
    load_row_terms(own_rows, matrix, [&](int s) {
      return strip_place(first_row / kStripRows + min(int(warp) * kWarpStrips + s, strips - 1));
    });
  }

  // No CTA may leave while another still reads its accumulators.
  __device__ ~Mainloop() {
    if constexpr (kSlices > 1) meet_cluster();
  }

  // The producers do all their work here, and do not return.
  __device__ void prologue() const {
    PipelineState::init(32 + 1, kSliceThreads);  // each lane of the weights' warp, and TMA
    __syncthreads();

    if (warp >= kSliceWarps) {
      Budget::give();
      PipelineState state;
      if (warp == kSliceWarps) {
        prefetch_tensor_map(&x);
        pdl_wait();
        state.fill(steps, [&](int step) {
          if (!is_elected()) return;
          arrive_after_bytes(state.full(), kTokenStageBytes);
          tma_load(shared_start() + state.stage * kTokenStageBytes, &x, first_token,
                   (first_step + step) * kStepElements, state.full());
        });
      } else if (warp == kThreads / 32 - 1) {
        // Weights do not depend on the previous kernel, so they need not wait for it.
        state.fill(steps, [&](int step) {
          weights.request(step, state.stage, strips);
          arrive_after_copies(state.full());
        });
      }
      retire();
    }
    Budget::take();
    pdl_wait();
  }

  // Walk along K with the first kUsed tokens.
  template <int kUsed = kTokens>
  __device__ void run() const {
    Accumulator acc[kWarpStrips][kUsed / 8][4] = {};
    multiply<Budget::kInFlight>(acc, weights, own_rows, {}, first_step, steps);
    sync_barrier<1, kSliceThreads>();
    store_accumulators(reinterpret_cast<float*>(shared), warp, acc, own_rows);
    kSlices > 1 ? sync_cluster() : sync_barrier<1, kSliceThreads>();
  }

  // As `run`, but with no more tokens than `used` needs, for CTAs that are often part full.
  template <int kUsed = kTokens>
  __device__ void run_for(int used) const {
    constexpr int kFewer = kUsed - (kTokens > 160 ? 32 : 16);
    if constexpr (kFewer >= kTokens / 2) {
      if (used <= kFewer) return run_for<kFewer>(used);
    }
    run<kUsed>();
  }

  template <int kCount>
  __device__ static Floats<kCount> accumulators(u32 token, u32 row) {
    const auto* own =
        reinterpret_cast<const Floats<kCount>*>(shared + (token * kAccStride + row) * 4);
    if constexpr (kSlices == 1) return *own;
    Floats<kCount> totals = {};
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const Floats<kCount> part = *in_cta(own, slice);
#pragma unroll
      for (int i = 0; i < kCount; ++i) totals.at[i] += part.at[i];
    }
    return totals;
  }
};
