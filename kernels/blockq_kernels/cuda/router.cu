// A router for a few tokens: logits = x * weights^T, their scores, and the top-k with its weights.
//
// A cluster serves eight tokens. Each of its warps multiplies them by 16 experts over a slice of K,
// having fetched those weights ahead of the PDL wait. It sends token t's sums to CTA t, through
// distributed shared memory, where one warp adds them in a fixed order and picks the experts.

#include "ptx/sm90.cuh"

constexpr int kTokens = 8;  // and the CTAs of a cluster
constexpr int kExpertTiles = ceil_div(kExperts, 16);
constexpr int kSteps = kColumns / 32;  // in each, four lanes read 16 bytes of a row apiece
constexpr int kSliceSteps = ceil_div(kSteps, kSlices);
constexpr int kHeldSteps = kSliceSteps < 8 ? kSliceSteps : 8;
constexpr int kPerLane = ceil_div(kExperts, 32);  // lane l has experts l, l + 32 and so on
constexpr int kGroupSize = kExperts / kGroups;

static_assert(kColumns % 32 == 0, "K is whole steps");
static_assert(kExpertTiles * kSlices <= kTokens * kThreads / 32, "each part has a warp");
static_assert(kTopK <= 32 && kGroups <= 32, "a lane holds one route, and judges one group");

using Sums = float[kSlices][kExpertTiles * 16];

// Unsigned keys that sort as the floats do. None is 0, which is left to mean "not on offer".
__device__ inline u32 key_of(float value) {
  const u32 bits = __float_as_uint(value + 0.0f);  // -0 ties with 0
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

__device__ inline u32 own_expert(int i) { return threadIdx.x + 32 * i; }

// Takes the best that is on offer, and of equals the first. Lane l offers numbers l + 32 i.
template <int kCount>
__device__ inline u32 take_best(u32 (&keys)[kCount]) {
  u32 key = keys[0], number = threadIdx.x;
#pragma unroll
  for (int i = 1; i < kCount; ++i) {
    if (keys[i] > key) key = keys[i], number = own_expert(i);
  }
  const u32 best = ~warp_max(key == warp_max(key) ? ~number : 0);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (own_expert(i) == best) keys[i] = 0;
  }
  return best;
}

// The weights of one warp, some steps at a time. A and B of `mma` may have K in any one order.
struct HeldWeights {
  Words<4> rows[kHeldSteps][2];

  __device__ void load(const Words<4>* weights, u32 expert, int first_step, int end) {
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 row = min(expert + 8 * half, kExperts - 1);
        rows[step][half] = load_step(weights + row * (kColumns / 8), first_step + step, end);
      }
    }
  }

  __device__ void multiply(float (&acc)[4], const Words<4>* x, int first_step, int end) const {
    Words<4> b[kHeldSteps];
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) b[step] = load_step(x, first_step + step, end);
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      const auto &low = rows[step][0].at, &high = rows[step][1].at;
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const Words<4> a = {{low[i], high[i], low[i + 1], high[i + 1]}};
        mma<kActivationType>(acc, a, b[step].at[i], b[step].at[i + 1]);
      }
    }
  }

 private:
  __device__ static Words<4> load_step(const Words<4>* row, int step, int end) {
    return row && step < end ? load_fresh(row + 4 * step + threadIdx.x % 4) : Words<4>{};
  }
};

__device__ inline void compute_scores(float (&scores)[kPerLane], const Sums& sums) {
  float peak = -3e38f, total = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    float logit = 0;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      logit += sums[slice][min(own_expert(i), kExperts - 1)];
    }
    scores[i] = kRoundsLogits ? widen<kActivationType>(narrow<kActivationType>(logit)) : logit;
    peak = fmaxf(peak, scores[i]);
  }
  if (kSoftmax) {
    const u32 key = warp_max(key_of(peak));
    peak = __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    scores[i] = kSoftmax ? __expf(scores[i] - peak) : 1 / (1 + __expf(-scores[i]));
    if (own_expert(i) < kExperts) total += scores[i];
  }
  if (!kSoftmax) return;
  const float share = 1 / lanes_sum<32>(total);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) scores[i] *= share;
}

// A bit for each of the best groups. A group counts its best expert, or with a bias its best two.
__device__ inline u32 best_groups(const float* biased) {
  float first = -3e38f, second = first;
  for (int i = 0; i < kGroupSize; ++i) {
    const float score = biased[min(threadIdx.x, kGroups - 1) * kGroupSize + i];
    second = fmaxf(second, fminf(first, score));
    first = fmaxf(first, score);
  }
  u32 keys[1] = {threadIdx.x < kGroups ? key_of(kBiased ? first + second : first) : 0}, groups = 0;
#pragma unroll
  for (int i = 0; i < kTopGroups; ++i) groups |= 1u << take_best(keys);
  return groups;
}

// A token that `is_padding` gets the id -1, which no expert serves.
extern "C" __global__ void __launch_bounds__(kThreads)
    router(const Words<4>* x, i64 tokens, const Words<4>* weights, const float* bias,
           const bool* is_padding, float* route_weights, int* ids) {
  __shared__ Sums sums;
  __shared__ float plain[32 * kPerLane];
  __shared__ float biased[32 * kPerLane];
  const u32 rank = blockIdx.x % kTokens, first_token = blockIdx.x - rank;
  const u32 part = threadIdx.x / 32 * kTokens + rank, slice = part / kExpertTiles;
  const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, expert = part % kExpertTiles * 16 + g;
  const int first_step = slice * kSliceSteps, end = min(first_step + kSliceSteps, kSteps);
  const bool picks = threadIdx.x < 32 && blockIdx.x < tokens;

  HeldWeights held;
  held.load(weights, expert, first_step, end);
  float biases[kPerLane] = {};
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (kBiased && picks) biases[i] = load_fresh(bias + min(own_expert(i), kExperts - 1));
  }
  meet_cluster();  // a CTA's shared memory exists once it has started
  pdl_wait();

  const bool is_skipped = picks && is_padding && load_fresh(is_padding + blockIdx.x);
  const Words<4>* row = first_token + g < tokens ? x + (first_token + g) * (kColumns / 8) : nullptr;
  float acc[4] = {};
  held.multiply(acc, row, first_step, end);
  for (int step = first_step + kHeldSteps; step < end; step += kHeldSteps) {
    held.load(weights, expert, step, end);
    held.multiply(acc, row, step, end);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (const u32 token = 2 * t + i % 2; slice < kSlices && first_token + token < tokens) {
      *in_cta(&sums[slice][expert + i / 2 * 8], token) = acc[i];
    }
  }
  sync_cluster();
  if (!picks) return;

  float scores[kPerLane];
  compute_scores(scores, sums);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    plain[own_expert(i)] = scores[i];
    biased[own_expert(i)] = scores[i] += biases[i];
  }
  __syncwarp();
  const u32 groups = kTopGroups < kGroups ? best_groups(biased) : ~0u;
  u32 keys[kPerLane], picked = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const bool is_offered = own_expert(i) < kExperts && groups >> own_expert(i) / kGroupSize & 1;
    keys[i] = is_offered ? key_of(scores[i]) : 0;
  }
#pragma unroll
  for (int route = 0; route < kTopK; ++route) {
    if (const u32 best = take_best(keys); threadIdx.x == route) picked = best;
  }

  const float score = threadIdx.x < kTopK ? plain[picked] : 0;
  const float total = kRenormalizes ? lanes_sum<32>(score) : 1;
  const float weight = score / (total > 0 ? total : 1) * __int_as_float(kScaleBits);
  if (threadIdx.x >= kTopK) return;
  ids[blockIdx.x * kTopK + threadIdx.x] = is_skipped ? -1 : int(picked);
  route_weights[blockIdx.x * kTopK + threadIdx.x] = is_skipped ? 0 : weight;
}
