// What Hopper's two GEMMs share: a pipeline that changes hands on mbarriers, and its consumers'
// walk along K.
//
// Weights are the register operand, and tokens the flexible side in shared memory. A warp decodes
// its next operand while the tensor cores work through the earlier ones.
#pragma once

#include "gemm/tile.cuh"
#include "ptx/sm90.cuh"

constexpr int kThreads = kSliceThreads + 128;  // the consumers, and then the producer warpgroup

static_assert(kSliceWarps % 4 == 0, "wgmma takes a warpgroup");

__device__ inline u32 shared_start() { return __cvta_generic_to_shared(shared); }

constexpr int kBarrierBytes = 128;  // of one ring

// A place in a ring of kCount stages, and the barriers on which that stage changes hands.
template <int kCount, int kBarriersAt>
struct RingState {
  static_assert(kCount * 16 <= kBarrierBytes, "each stage has two barriers");

  u32 stage = 0, phase = 0;

  __device__ u32 full() const { return shared_start() + kBarriersAt + stage * 8; }
  __device__ u32 empty() const { return full() + kCount * 8; }
  __device__ void wait_until_full() const { wait_for_phase(full(), phase); }
  __device__ void wait_until_empty() const { wait_for_phase(empty(), phase ^ 1); }
  __device__ RingState next() const {
    return stage == kCount - 1 ? RingState{0, phase ^ 1} : RingState{stage + 1, phase};
  }

  __device__ static void init(u32 filling_arrivals, u32 emptying_arrivals) {
    if (threadIdx.x >= kCount) return;
    init_barrier(RingState{threadIdx.x}.full(), filling_arrivals);
    init_barrier(RingState{threadIdx.x}.empty(), emptying_arrivals);
    fence_shared();
  }

  // A producer's walk: `request(step)` fills this stage.
  template <typename Request>
  __device__ void fill(int steps, Request request) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, *this = next()) {
      wait_until_empty();
      request(step);
    }
  }
};

// Shared memory starts with every stage's tokens, then has their weights, and ends in barriers.
using Weights = WeightPipeline<kSliceWarps * kWarpStrips, 1>;
constexpr int kPipelineBarriersAt = kSharedBytes - kBarrierBytes;
using PipelineState = RingState<kStages, kPipelineBarriersAt>;
constexpr int kTokenStageBytes = kTokens * kStepElements * 2;
constexpr int kWeightsAt = kStages * kTokenStageBytes;
constexpr int kPipelineBytes = kWeightsAt + kStages * Weights::kStageBytes;

static_assert(kStages >= 3, "two stages are read at once");

// The producers hand their spare registers to the consumers, unless those have enough already.
// `setmaxnreg` takes a whole warpgroup, which is why there are four producer warps.
template <int kProducers>
struct Registers {
  static constexpr int kFirst = 65536 / (kCtasPerSm * kThreads) / 8 * 8;
  static constexpr int kConsumers = (kFirst * kThreads - kProducers * 128) / kSliceThreads / 8 * 8;

  // Operands that wait for the tensor cores while the next is decoded: two, if registers allow.
  // The loop takes 24, and a strip its accumulators and more for a packed step and its operands.
  static constexpr int kStrip = kTokens / 2 + (kInt8 ? 36 : 24);
  static constexpr int kInFlight = kWarpStrips * kStrip + 24 <= kConsumers ? 2 : 1;

  __device__ static void give() {
    if constexpr (kFirst < 256) shrink_registers_to<kProducers>();
  }
  __device__ static void take() {
    if constexpr (kFirst < 256) grow_registers_to<kConsumers>();
  }
};

// Add `steps` steps to the accumulators. All their stages are handed back but the last, which is
// given. Nothing may branch among a step's `wgmma`s, or ptxas runs them one by one.
template <int kInFlight, int kGroups>
__device__ inline PipelineState multiply(Accumulator (&acc)[kWarpStrips][kGroups][4],
                                         const Weights& weights, const WarpRows& rows,
                                         PipelineState state, int first_step, int steps) {
  PipelineState last;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, last = state, state = state.next()) {
    state.wait_until_full();
    PackedStep packed[kWarpStrips];
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s) packed[s] = weights.read(state.stage, s);
    const u64 tile_of_x = matrix_descriptor(shared_start() + state.stage * kTokenStageBytes);

#pragma unroll
    for (int index = 0; index < 4; ++index) {
      wait_for_wgmma<kInFlight>();
      Words<4> operands[kWarpStrips];
#pragma unroll
      for (int s = 0; s < kWarpStrips; ++s) {
        operands[s] = packed[s].operand(first_step + step, index, rows[s]);
        for (u32& word : operands[s].at) word = pin(word);  // or it could sink past the fence
      }
      fence_wgmma();
#pragma unroll
      for (int s = 0; s < kWarpStrips; ++s)
        wgmma<kOperandType>(acc[s], operands[s], tile_of_x + index * 2);
      commit_wgmma();
    }
    // Those waits have seen out the last step's `wgmma`s.
    if (step > 0) arrive(last.empty());
  }

  wait_for_wgmma<0>();
  for (auto& strip : acc)
    for (auto& group : strip)
      for (auto& value : group) value = pin(value);  // or it could be read ahead of the wait
  return last;
}
