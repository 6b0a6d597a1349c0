// y = epilogue(x * weights^T + bias) for a large batch on Hopper: of a linear layer or, with
// kGrouped, of experts whose routes lie sorted in x.
//
// A CTA stays on its SM and takes one output tile after another. The tensor cores stand still only
// for the epilogue's arithmetic, as other warps do all that comes before and after a tile:
//
//     weights' warp --+
//                     +--> pipeline --> consumer warps --> output queue --> store warps
//     tokens' warp ---+                       ^                                  |
//                                             +------- the next tile's terms ----+

#include "gemm/output_queue.cuh"
#include "routing.cuh"

static_assert(kWarpStrips == 1 && kSliceWarps == 8 && kSlices == 1, "a tile has 128 whole rows");
static_assert(!kRank, "the epilogue has no correction");
static_assert(kTokenUnit == 32, "with more heights, ptxas runs the wgmmas one by one");

constexpr int kLeastTokens = kTokens / 2;  // below which decoding sets the time

// Whether tokens may have scales. At 16 bits, that is a route's weight on its input.
constexpr bool kScaled = kInt8 || kGrouped;

// The producer warpgroup starts with the two store warps.
constexpr int kTokensWarp = kSliceWarps + 2, kWeightsWarp = kSliceWarps + 3;

// All that the consumers learn of a tile. The pairs are for the `LaneRows` of each four lanes.
struct alignas(16) TileTerms {
  float token_scales[kTokens];
  Floats<2> gains[kSliceThreads / 4], bias[kSliceThreads / 4];
  int tokens;  // none after the last tile
  Floats<2> row_scales[kFp4 ? kSliceThreads / 4 : 1];
};

// Shared memory:   | pipeline | queue | barriers | two tiles' terms | barriers | barriers |
//
// A slot of terms is free again once its tile has left the queue, so nothing waits for that.
constexpr int kTermsBarriersAt = kPipelineBarriersAt - kBarrierBytes;
constexpr int kTermsAt = kTermsBarriersAt - 2 * sizeof(TileTerms);
using TermsState = RingState<2, kTermsBarriersAt>;
using Queue = OutputQueue<kPipelineBytes, kTermsAt - kBarrierBytes>;
using Budget = Registers<56>;

__device__ inline TileTerms& terms_at(TermsState state) {
  return reinterpret_cast<TileTerms*>(shared + kTermsAt)[state.stage];
}

struct Work {
  int expert, first_token, tokens;
  u32 first_row;
};

struct Problem {
  const char* matrices;
  const Group* groups;
  u32 token_tiles, all_tokens, rows;

  // Each kind of producer walks this CTA's tiles by itself.
  template <typename Visit>
  __device__ void for_each_tile(Visit visit) const {
    const u32 count = token_tiles * ceil_div(rows, kRows);
#pragma unroll 1
    for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
      const OutputTile tile(index, token_tiles, rows);
      const Group group = kGrouped ? load_group(groups + tile.token_tile) : share(tile.token_tile);
      if (group.expert == kNoExpert) continue;
      visit(Work{group.expert, group.start, group.count, tile.first_row});
    }
  }

  __device__ int strips() const { return ceil_div(rows, kStripRows); }

  __device__ const char* strip(const Work& work, u32 place) const {
    return matrices + (i64(work.expert) * strips() + place) * kStripBytes;
  }

 private:
  // A linear layer's tokens are shared out evenly.
  __device__ Group share(u32 token_tile) const {
    const u32 units = ceil_div(all_tokens, kTokenUnit);
    const u32 each = units / token_tiles, more = units % token_tiles;
    const u32 start = (token_tile * each + min(token_tile, more)) * kTokenUnit;
    return {0, int(start), int(min((each + (token_tile < more)) * kTokenUnit, all_tokens - start))};
  }
};

__device__ inline void produce_weights(const Problem& problem) {
  PipelineState state;
  problem.for_each_tile([&](const Work& work) {
    const int first = work.first_row / kStripRows,
              strips = min(problem.strips() - first, kSliceWarps);
    const Weights weights(shared_start() + kWeightsAt, problem.strip(work, strip_place(first)), 0);
    state.fill(kSteps, [&](int step) {
      weights.request(step, state.stage, strips);
      arrive_after_copies(state.full());
    });
  });
}

__device__ inline void produce_tokens(const Problem& problem, const TensorMap& x) {
  constexpr int kBoxBytes = kTokenUnit * kStepElements * 2;
  PipelineState state;
  problem.for_each_tile([&](const Work& work) {
    const int boxes = ceil_div(work.tokens, kTokenUnit);
    state.fill(kSteps, [&](int step) {
      if (!is_elected()) return;
      arrive_after_bytes(state.full(), boxes * kBoxBytes);
#pragma unroll 1
      for (int box = 0; box < boxes; ++box) {
        tma_load(shared_start() + state.stage * kTokenStageBytes + box * kBoxBytes, &x,
                 work.first_token + box * kTokenUnit, step * kStepElements, state.full());
      }
    });
  });
}

__device__ inline void load_terms(TileTerms& terms, u32 thread, const Problem& problem,
                                  const Work& work, const u16* bias, const float* token_scales) {
  const LaneRows own(thread / 8, thread % 8);
  const u32 place = strip_place(min(work.first_row / kStripRows + own.strip, problem.strips() - 1));
  const RowTerms rows = row_terms_of(problem.strip(work, place), own.g);
  if constexpr (kFp4) terms.row_scales[thread] = rows.scales;
  if constexpr (kInt8) terms.gains[thread] = rows.gains;
  if constexpr (kScaled) {
#pragma unroll
    for (int token = thread; token < kTokens; token += Queue::kStoreThreads) {
      const int source = work.first_token + min(token, work.tokens - 1);
      terms.token_scales[token] = kInt8 || token_scales ? load_fresh(token_scales + source) : 1;
    }
  }
  if (bias) bias += i64(work.expert) * problem.rows;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 row = place * kStripRows + half * 8 + own.g;
    terms.bias[thread].at[half] = load_columns<1>(bias, row, problem.rows).at[0];
  }
}

// The store warps keep the terms one tile ahead of the outputs.
__device__ inline void serve_consumers(u32 thread, const Problem& problem, const u16* bias,
                                       const float* token_scales, u16* y, u32 y_stride) {
  TermsState state;
  Queue queue;
  Work running{};
  const auto announce_and_drain_last = [&](const Work& work) {
    if (thread == 0) terms_at(state).tokens = work.tokens;
    arrive(state.full());
    state = state.next();
#pragma unroll 1
    for (int done = 0; done < running.tokens; done += Queue::kStageTokens) {
      queue.pop(thread, y + i64(running.first_token + done) * y_stride, y_stride,
                running.tokens - done, running.first_row / kBranches, problem.rows / kBranches);
    }
    running = work;
  };
  problem.for_each_tile([&](const Work& work) {
    load_terms(terms_at(state), thread, problem, work, bias, token_scales);
    announce_and_drain_last(work);
  });
  announce_and_drain_last(Work{});
}

struct Consumer {
  u32 warp;
  Weights weights;
  PipelineState state;
  Queue queue;

  __device__ Consumer(u32 warp, LaneRows own)
      : warp(warp),
        weights(shared_start() + kWeightsAt, nullptr, 0, own.strip, own.g * 4 + threadIdx.x % 4) {}

  __device__ void run() {
    for (TermsState slot;; slot = slot.next()) {
      slot.wait_until_full();
      const TileTerms& terms = terms_at(slot);
      const int tokens = __shfl_sync(0xffffffff, terms.tokens, 0);
      if (!tokens) return;
      run_tile(tokens, terms);
    }
  }

 private:
  // With no more tokens than the tile has. Each height has a loop of its own.
  template <int kUsed = kTokens>
  __device__ void run_tile(int tokens, const TileTerms& terms) {
    if constexpr (kUsed > kLeastTokens) {
      if (tokens <= kUsed - kTokenUnit) return run_tile<kUsed - kTokenUnit>(tokens, terms);
    }
    const WarpRows rows = {{kFp4 ? terms.row_scales[threadIdx.x / 4] : Floats<2>{},
                            kInt8 ? terms.gains[threadIdx.x / 4] : Floats<2>{}}};
    Accumulator acc[1][kUsed / 8][4] = {};
    const PipelineState last = multiply<Budget::kInFlight>(acc, weights, rows, state, 0, kSteps);
    arrive(last.empty());
    state = last.next();
    // The store warps pop a stage for each unit that has tokens, and the lowest loop may have
    // fewer.
    finish(kUsed > kLeastTokens ? kUsed : tokens, acc[0], terms, rows[0]);
  }

  template <int kAllGroups>
  __device__ void finish(int tokens, const Accumulator (&acc)[kAllGroups][4],
                         const TileTerms& terms, const RowTerms& rows) {
    constexpr int kGroups = Queue::kStageTokens / 8;
    const Floats<2> bias = terms.bias[threadIdx.x / 4];
    const Floats<2> row_scales = {row_scale(rows, 0), row_scale(rows, 1)};
    const auto* token_scales = reinterpret_cast<const Floats<2>*>(terms.token_scales);
    const bool has_gates = threadIdx.x % 32 < 16;
#pragma unroll
    for (int first = 0; first < kAllGroups; first += kGroups) {
      if (first * 8 >= tokens) break;
      u32 pairs[2 / kBranches][kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Floats<2> scales =
            kScaled ? token_scales[(first + group) * 4 + threadIdx.x % 4] : Floats<2>{1, 1};
        float outputs[2][2];  // by half, and then by token
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const auto value = [&](int half) {
            const float total = acc[first + group][2 * half + i] * row_scales.at[half];
            return total * scales.at[i] + bias.at[half];
          };
          if constexpr (kGated) {  // a gate's lane finishes row g, and its partner row g + 8
            const float traded = __shfl_xor_sync(0xffffffff, has_gates ? value(1) : value(0), 16);
            outputs[0][i] = epilogue(has_gates ? value(0) : traded, has_gates ? traded : value(1));
          } else {
            outputs[0][i] = epilogue(value(0), 0), outputs[1][i] = epilogue(value(1), 0);
          }
        }
#pragma unroll
        for (int half = 0; half < 2 / kBranches; ++half)
          pairs[half][group] = narrow_pair<kOutputType>(outputs[half][0], outputs[half][1]);
      }
      queue.push(warp, pairs);
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    persistent_gemm(const char* matrices, const __grid_constant__ TensorMap x, const u16* bias,
                    const float* token_scales, const Group* groups, i64 token_tiles, i64 all_tokens,
                    i64 rows, u16* y, i64 y_stride) {
  const u32 warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);  // which all its lanes agree on
  PipelineState::init(32 + 1, kSliceThreads);  // each lane of the weights' warp, and TMA
  TermsState::init(Queue::kStoreThreads, 1);
  Queue::init();
  __syncthreads();

  if (warp < kSliceWarps) {
    Budget::take();
    return Consumer(warp, LaneRows(warp, threadIdx.x % 32 / 4)).run();
  }

  Budget::give();
  const Problem problem{matrices, groups, u32(token_tiles), u32(all_tokens), u32(rows)};
  const bool fetches_weights = warp == kWeightsWarp;
  if (kGrouped) {
    pdl_relay();  // of the sort's results
  } else if (!fetches_weights) {
    pdl_wait();
  }
  if (fetches_weights) {
    produce_weights(problem);
  } else if (warp == kTokensWarp) {
    produce_tokens(problem, x);
  } else {
    serve_consumers(threadIdx.x - kSliceThreads, problem, bias, token_scales, y, y_stride);
  }
  retire();
}
