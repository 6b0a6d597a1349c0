// Finished outputs on their way from the consumers' registers to global memory, 32 tokens a stage.
// Two store warps empty the queue while the consumers are at their next tile.
#pragma once

#include "gemm/wgmma.cuh"

// Which rows g and g + 8 of which strip a consumer's lane multiplies. With a gate, lanes 0 to 15
// take gate rows and lanes 16 to 31 their up rows, so that a shuffle brings the two together.
struct LaneRows {
  u32 strip, g;

  __device__ LaneRows(u32 warp, u32 quad) : strip(warp), g(quad) {
    if (kGateStrips) {
      strip = warp / 2 * 2 + quad / 4, g = warp % 2 * 4 + quad % 4;
    } else if (kGated) {
      g = quad % 4 * 2 + quad / 4;
    }
  }
};

// It lies from byte kStart to byte kEnd of shared memory, and its barriers follow.
template <int kStart, int kEnd>
struct OutputQueue {
  static constexpr int kStageTokens = 32, kStoreThreads = 64;
  static constexpr int kWidth = kRows / kBranches;
  static constexpr int kTokenBytes = kWidth * 2 + 16;  // the padding spreads tokens over the banks
  static constexpr int kStageBytes = kStageTokens * kTokenBytes;
  static constexpr int kRoom = (kEnd - kStart) / kStageBytes;
  static_assert(kRoom >= 2, "the queue fits");

  using State = RingState<(kRoom < 8 ? kRoom : 8), kEnd>;
  State state;

  __device__ static void init() { State::init(kSliceThreads, kStoreThreads); }

  // A consumer's outputs, as a word for tokens 2t and 2t + 1 of each eight, in each of its columns.
  __device__ void push(u32 warp, const u32 (&pairs)[2 / kBranches][kStageTokens / 8]) {
    const u32 own = stage() + threadIdx.x % 32 * kTokenBytes + warp * (kStripRows / kBranches) * 2;
    state.wait_until_empty();
#pragma unroll
    for (int half = 0; half < 2 / kBranches; ++half)
      store_matrices_transposed(own + half * 16, pairs[half]);
    pass_on(state.full());
  }

  // A store warp's turn: write the first `tokens` of a stage to the rows that start at `first`.
  // Those are padded to eight columns, which get zeros from the rows that pad a strip.
  __device__ void pop(u32 thread, u16* first, u32 stride, int tokens, u32 first_column, u32 width) {
    constexpr int kTokenThreads = kWidth / 8, kPassTokens = kStoreThreads / kTokenThreads;
    constexpr int kAtOnce = 4;
    const u32 chunk = thread % kTokenThreads, column = first_column + chunk * 8;
    // Where `LaneRows` shares a strip between two warps, each has four of eight columns.
    const u32 low = kGateStrips ? chunk / 2 * 32 + chunk % 2 * 8 : chunk * 16;

    state.wait_until_full();
#pragma unroll 1
    for (int start = thread / kTokenThreads; start < tokens && start < kStageTokens;
         start += kAtOnce * kPassTokens) {
      Words<4> runs[kAtOnce];
#pragma unroll
      for (int pass = 0; pass < kAtOnce; ++pass) {
        const u32 at = stage() + (start + pass * kPassTokens) * kTokenBytes + low;
        if constexpr (kGateStrips > 0) {
          const Words<2> halves[2] = {load_shared<2>(at), load_shared<2>(at + 16)};
          runs[pass] = {halves[0].at[0], halves[0].at[1], halves[1].at[0], halves[1].at[1]};
        } else {
          runs[pass] = load_shared<4>(at);
        }
      }
#pragma unroll
      for (int pass = 0; pass < kAtOnce; ++pass) {
        const int token = start + pass * kPassTokens;
        if (token < tokens && column < width)
          *reinterpret_cast<Words<4>*>(first + token * stride + column) = runs[pass];
      }
    }
    pass_on(state.empty());
  }

 private:
  __device__ u32 stage() const { return shared_start() + kStart + state.stage * kStageBytes; }

  __device__ void pass_on(u32 barrier) {
    arrive(barrier);
    state = state.next();
  }
};
