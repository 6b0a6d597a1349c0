// The warp-specialized main loop on Hopper's `wgmma`. `tile.cuh` describes its interface.
//
// kSliceWarps consumer warps multiply, as `wgmma.cuh` has it. Two or three warps of the producer
// warpgroup fill the pipeline:
//
//     weights' warp --+                        +--> warp 0: kWarpStrips strips, all tokens
//                     +--> full | stage | -----+--> warp 1: the next strips
//     tokens' warps --+              empty <---+    ...
//
// Split-K: each of a cluster's kSlices CTAs takes a run of K, and the epilogue adds their
// accumulators in a fixed order, through distributed shared memory.
#pragma once

#include "gemm/wgmma.cuh"

constexpr int kEpilogueThreads = kSlices * kSliceThreads;
constexpr int kSpan = 4;
constexpr bool kHasSpareRegisters = false;

using Budget = Registers<kGathered ? 48 : 40>;

// The two ways in which producer warps bring a CTA's activations to `wgmma`, which leave the same
// bytes in the pipeline. Each makes kArrivals on the barrier of a stage as that fills.
template <bool kScattered>
struct ActivationProducer;

// Rows in order: one lane has TMA fetch a whole tile, and pad it with zeros.
template <>
struct ActivationProducer<false> {
  using Input = TensorMap;
  static constexpr int kWarps = 1, kArrivals = 1;

  const TensorMap* x;
  u32 stages;
  int first_row, first_step;

  template <typename RowOf>
  __device__ ActivationProducer(u32 stages, const Input& x, int, RowOf row_of, u32 first_step)
      : x(&x), stages(stages), first_row(row_of(0)), first_step(first_step) {
    prefetch_tensor_map(&x);
  }

  __device__ void request(int step, int stage, u32 barrier) const {
    if (!is_elected()) return;
    arrive_after_bytes(barrier, kTokenStageBytes);
    tma_load(stages + stage * kTokenStageBytes, x, first_row, (first_step + step) * kStepElements,
             barrier);
  }
};

// Rows from anywhere, which TMA cannot gather: every lane copies its share.
template <>
struct ActivationProducer<true> : ActivationPipeline<kTokens, 64, 1> {
  using Input = const u16*;
  using ActivationPipeline::ActivationPipeline;
  static constexpr int kWarps = 2, kArrivals = 64;

  __device__ void request(int step, int stage, u32 barrier) const {
    ActivationPipeline::request(step, stage);
    arrive_after_copies(barrier);
  }
};

using Activations = ActivationProducer<kGathered>;
using Input = Activations::Input;

static_assert(kPipelineBarriersAt >= kPipelineBytes, "the pipeline fits");
static_assert(kPipelineBarriersAt >= kTokens * kAccStride * 4, "the accumulators fit");

__device__ inline u32 output_tile_index() { return blockIdx.x / kSlices; }
__device__ inline u32 slice() { return blockIdx.x % kSlices; }
__device__ inline u32 epilogue_thread() { return slice() * kSliceThreads + threadIdx.x; }

template <typename RowOf>
struct Mainloop {
  u32 warp;  // from a shuffle, which tells the compiler that the whole warp agrees
  int first_step, steps, strips;
  Weights weights;
  const Input& x;
  int tokens;
  RowOf row_of;
  WarpRows own_rows;

  __device__ Mainloop(const char* matrix, i64 rows, u32 first_row, const Input& x, int tokens,
                      RowOf row_of)
      : warp(__shfl_sync(0xffffffff, threadIdx.x / 32, 0)),
        first_step(slice() * kSteps / kSlices),
        steps((slice() + 1) * kSteps / kSlices - first_step),
        strips(ceil_div(min(int(rows - first_row), kRows), kStripRows)),
        weights(shared_start() + kWeightsAt,
                matrix + i64(strip_place(first_row / kStripRows)) * kStripBytes,
                first_step * kStepTiles, warp * kWarpStrips),
        x(x),
        tokens(tokens),
        row_of(row_of) {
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
    PipelineState::init(32 + Activations::kArrivals, kSliceThreads);
    __syncthreads();

    if (warp >= kSliceWarps) {
      Budget::give();
      PipelineState state;
      if (warp < kSliceWarps + Activations::kWarps) {
        const Activations producer(shared_start(), x, tokens, row_of, first_step);
        pdl_wait();
        state.fill(steps, [&](int step) { producer.request(step, state.stage, state.full()); });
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
