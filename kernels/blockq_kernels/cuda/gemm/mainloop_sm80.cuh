// The main loop on `mma`, for every GPU from SM80. `tile.cuh` describes its interface.
//
// Weights take the 16-row side of the instruction and tokens the 8-wide side, so one token costs
// what eight do. A CTA is kSlices split-K slices of kSliceWarps warps. The warps of a slice share
// their activations, and the slices take turns along K:
//
//                           step 0    step 1    step 2    step 3   ...
//     kWarpStrips strips | slice 0 | slice 1 | slice 0 | slice 1 |      the slices' first warps
//     kWarpStrips strips | slice 0 | slice 1 | slice 0 | slice 1 |      their second warps
//
// Each slice leaves FP32 accumulators in shared memory, which the epilogue adds in a fixed order.
#pragma once

#include "gemm/tile.cuh"

constexpr int kThreads = kSlices * kSliceThreads;
constexpr int kEpilogueThreads = kThreads;
constexpr int kSpan = 1;
constexpr bool kHasSpareRegisters = true;
constexpr int kTokenGroups = ceil_div(kTokens, 8);

// A slice's shared memory holds its pipelines, and at the end its accumulators as [token][row].
constexpr int kSliceBytes = kSharedBytes / kSlices;

static_assert(kTokens < 8 || kTokens % 8 == 0, "mma takes eight tokens");
static_assert(kStages >= 2, "one stage is read while the others are filled");
static_assert(kSliceWarps == 1 || kSlices < 16,
              "a slice of several warps needs a barrier of its own");
static_assert(kThreads % kRows == 0, "a thread writes the same row for each of its tokens");
static_assert(kSliceBytes % 128 == 0, "the activation pipeline is aligned");
static_assert(kSliceBytes >= kTokens * kAccStride * 4, "the accumulators fit");

using Input = const u16*;

__device__ inline u32 output_tile_index() { return blockIdx.x; }
__device__ inline u32 epilogue_thread() { return threadIdx.x; }
__device__ inline u32 slice() { return threadIdx.x / kSliceThreads; }
__device__ inline u32 warp_in_slice() { return threadIdx.x / 32 % kSliceWarps; }

__device__ inline float& slice_accumulator(u32 slice, u32 token, u32 row) {
  return reinterpret_cast<float*>(shared + slice * kSliceBytes)[token * kAccStride + row];
}

// kSplitK neighbouring slices share one GEMM. The count of strips must be a multiple of
// kWarpStrips.
template <int kSplitK = kSlices>
struct Mainloop {
  using Activations = ActivationPipeline<kTokens, kSliceThreads, kSplitK>;
  using Weights = WeightPipeline<kWarpStrips, kSplitK>;

  static_assert(kSlices % kSplitK == 0, "GEMMs share the slices evenly");
  static_assert(kSliceBytes >=
                    kStages * (Activations::kStageBytes + kSliceWarps * Weights::kStageBytes),
                "the pipelines fit");

  Weights weights;
  Activations activations;
  int steps;  // of this slice; with none, its accumulators are zero
  WarpRows own_rows;

  template <typename RowOf>
  __device__ Mainloop(const char* matrix, i64 rows, u32 first_row, const u16* x, int tokens,
                      RowOf row_of)
      : weights(pipelines() +
                    kStages * (Activations::kStageBytes + warp_in_slice() * Weights::kStageBytes),
                matrix + first_strip(rows, first_row) * kStripBytes,
                slice() % kSplitK * kStepTiles),
        activations(pipelines(), x, tokens, row_of, slice() % kSplitK),
        steps(kSteps / kSplitK + (slice() % kSplitK < kSteps % kSplitK)) {
    load_row_terms(own_rows, matrix,
                   [&](int s) { return first_strip(rows, first_row) + strip_place(s); });
  }

  // Fill the pipelines. Weights do not depend on the previous kernel, so they need not wait for it.
  __device__ void prologue() const {
#pragma unroll
    for (int step = 0; step < kStages - 1; ++step) {
      if (step < steps) weights.request(step, step);
    }
    pdl_wait();
#pragma unroll
    for (int step = 0; step < kStages - 1; ++step) {
      if (step < steps) activations.request(step, step);
      cp_async_commit();
    }
  }

  // Walk along K with the first 8 * kGroups tokens, refilling the stage that the last step read.
  // Every slice passes as many barriers, with a step or without, or racecheck reports false
  // hazards.
  template <int kGroups = kTokenGroups>
  __device__ void run() const {
    Accumulator acc[kWarpStrips][kGroups][4] = {};
#pragma unroll kStages
    for (int step = 0, stage = 0, spent = kStages - 1; step < ceil_div(kSteps, kSplitK); ++step) {
      cp_async_wait<kStages - 2>();
      sync_slice();
      if (const int ahead = step + kStages - 1; ahead < steps) {
        weights.request(ahead, spent);
        activations.request(ahead, spent);
      }
      cp_async_commit();
      // Decoding asks only for a step's place in a word of zero points, which often stays put.
      const u32 passed = u32(step) * kSplitK % kZeroWordTiles;
      if (step < steps) multiply(acc, weights.first_step() + passed, stage);
      spent = stage;
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
    sync_slice();
    store_accumulators(&slice_accumulator(slice(), 0, 0), warp_in_slice(), acc, own_rows);
    __syncthreads();
  }

  // As `run`, but with no more groups than `tokens` needs, for CTAs that are often part full.
  template <int kGroups = kTokenGroups>
  __device__ void run_for(int tokens) const {
    constexpr int kFewer = kGroups > 4 ? kGroups - 2 : kGroups - 1;
    if constexpr (kFewer > 0) {
      if (tokens <= 8 * kFewer) return run_for<kFewer>(tokens);
    }
    run<kGroups>();
  }

  template <int kCount>
  __device__ static Floats<kCount> accumulators(u32 token, u32 row, u32 gemm = 0) {
    Floats<kCount> totals = {};
#pragma unroll
    for (int part = 0; part < kSplitK; ++part) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        totals.at[i] += slice_accumulator(gemm * kSplitK + part, token, row + i);
      }
    }
    return totals;
  }

 private:
  __device__ static u32 pipelines() {
    return u32(__cvta_generic_to_shared(shared)) + slice() * kSliceBytes;
  }

  // Warps past the last row reread the first, and their results are dropped.
  __device__ static i64 first_strip(i64 rows, u32 first_row) {
    const u32 row = first_row + warp_in_slice() * kWarpStrips * kStripRows;
    return row < rows ? strip_place(row / kStripRows) : 0;
  }

  // Each slice's barrier is a constant under a predicate. Branches cost up to 6% on an H200.
  template <int kSlice = 0>
  __device__ static void sync_slice() {
    if constexpr (kSliceWarps == 1) {
      __syncwarp();
    } else if constexpr (kSlices == 1) {
      __syncthreads();
    } else if constexpr (kSlice < kSlices) {
      sync_barrier_if_equal<1 + kSlice, kSliceThreads, kSlice>(slice());
      sync_slice<kSlice + 1>();
    }
  }

  template <int kGroups>
  __device__ void multiply(Accumulator (&acc)[kWarpStrips][kGroups][4], u32 step, int stage) const {
    PackedStep packed[kWarpStrips];
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s) packed[s] = weights.read(stage, s);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Words<4> w[kWarpStrips][2];
#pragma unroll
      for (int s = 0; s < kWarpStrips; ++s) {
        w[s][0] = packed[s].operand(step, 2 * half, own_rows[s]);
        w[s][1] = packed[s].operand(step, 2 * half + 1, own_rows[s]);
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Words<4> x = activations.read(stage, group, half);
#pragma unroll
        for (int s = 0; s < kWarpStrips; ++s) {
          mma<kOperandType>(acc[s][group], w[s][0], x.at[0], x.at[1]);
          mma<kOperandType>(acc[s][group], w[s][1], x.at[2], x.at[3]);
        }
      }
    }
  }
};
