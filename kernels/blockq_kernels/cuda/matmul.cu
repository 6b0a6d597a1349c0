// y = x * weights^T + bias on `mma`, from one token to a few hundred.
//
// Weights take the 16-row side of the instruction and tokens the 8-wide side, so one token costs
// what eight do. A thread block is kTeams teams of kTeamWarps warps. The warps of a team share
// their activations, and the teams take turns along K:
//
//                          tile 0   tile 1   tile 2   tile 3   ...
//     kWarpStrips strips | team 0 | team 1 | team 0 | team 1 |      the teams' first warps
//     kWarpStrips strips | team 0 | team 1 | team 0 | team 1 |      their second warps
//
// Teams meet only at the end, where their FP32 sums are added in a fixed order.

#include "rings.cuh"

constexpr int kTeamThreads = kTeamWarps * 32;
constexpr int kThreads = kTeams * kTeamThreads;
constexpr int kRows = kTeamWarps * kWarpStrips * kStripRows;
constexpr int kSteps = ceil_div(kTiles, kTeams);
constexpr int kTokenGroups = kTokens / 8;

using Activations = ActivationRing<kTokens, kTeamThreads, kTeams>;
using Weights = WeightRing<kWarpStrips, kTeams>;
using Sums = float[kWarpStrips][kTokenGroups][4];

// A team's shared memory holds its rings, and at the end its sums.
constexpr int kTeamBytes = kSharedBytes / kTeams;
constexpr int kSumsStride = kRows + 4;  // spreads a warp's sums over all 32 banks

static_assert(kTokens % 8 == 0, "mma takes eight tokens");
static_assert(kStages >= 2, "one stage is read while the others are filled");
static_assert(kTeamWarps == 1 || kTeams < 16, "a team of several warps needs a barrier of its own");
static_assert(kThreads % kRows == 0, "each thread finishes one row");
static_assert(kTeamBytes % 128 == 0, "the activation ring is aligned");
static_assert(kTeamBytes >=
                  kStages * (Activations::kStageBytes + kTeamWarps * Weights::kStageBytes),
              "the rings fit");
static_assert(kTeamBytes >= kTokens * kSumsStride * 4, "the sums fit");

__device__ inline void sync_team(u32 team) {
  if constexpr (kTeamWarps == 1) {
    __syncwarp();
  } else {
    if (kNamed)
      sync_barrier(1 + team, kTeamThreads);
    else
      __syncthreads();
  }
}

__device__ inline void multiply_tile(Sums& sums, const Weights& weights,
                                     const Activations& activations, u32 tile, int stage) {
  PackedTile packed[kWarpStrips];
#pragma unroll
  for (int s = 0; s < kWarpStrips; ++s) packed[s] = weights.read(stage, s);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Words<4> w[kWarpStrips][2];
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s) {
      w[s][0] = packed[s].operand(tile, 2 * half);
      w[s][1] = packed[s].operand(tile, 2 * half + 1);
    }
#pragma unroll
    for (int group = 0; group < kTokenGroups; ++group) {
      const Words<4> x = activations.read(stage, group, half);
#pragma unroll
      for (int s = 0; s < kWarpStrips; ++s) {
        mma(sums[s][group], w[s][0], x.at[0], x.at[1]);
        mma(sums[s][group], w[s][1], x.at[2], x.at[3]);
      }
    }
  }
}

// A warp's sums, out of `mma` order into its team's [token][row] table.
__device__ inline void store_sums(float* table, const Sums& sums, u32 warp) {
  const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int s = 0; s < kWarpStrips; ++s) {
#pragma unroll
    for (int group = 0; group < kTokenGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 token = group * 8 + 2 * t + i % 2;
        const u32 row = (warp * kWarpStrips + s) * kStripRows + g + i / 2 * 8;
        table[token * kSumsStride + row] = sums[s][group][i];
      }
    }
  }
}

// The count of strips must be a multiple of kWarpStrips.
extern "C" __global__ void __launch_bounds__(kThreads)
    matmul(const char* matrix, const u16* x, const u16* bias, u16* y, i64 all_tokens, i64 rows) {
  extern __shared__ __align__(128) char shared[];
  const u32 team = threadIdx.x / kTeamThreads, warp = threadIdx.x / 32 % kTeamWarps;

  // Blocks that read the same weights are neighbours, so that L2 serves all but the first.
  const u32 token_blocks = ceil_div(all_tokens, kTokens);
  const int first_token = blockIdx.x % token_blocks * kTokens;
  const int first_row = blockIdx.x / token_blocks * kRows;
  const int tokens = min(kTokens, int(all_tokens) - first_token);

  // Warps past the last row reread the first, and their sums are dropped.
  const u32 warp_row = first_row + warp * kWarpStrips * kStripRows;
  const char* strip = matrix + i64(warp_row < rows ? warp_row / kStripRows : 0) * kStripBytes;
  const u32 rings = u32(__cvta_generic_to_shared(shared)) + team * kTeamBytes;
  const Weights weights(rings + kStages * (Activations::kStageBytes + warp * Weights::kStageBytes),
                        strip, team);
  const Activations activations(rings, x + i64(first_token) * Activations::kRowStride, tokens,
                                team);
  const int steps = kTiles / kTeams + (team < kTiles % kTeams);  // that have a tile

  // Fill the rings. Weights do not depend on the previous kernel, so they need not wait for it.
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < steps) weights.request(step, step);
  }
  wait_for_predecessor();
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < steps) activations.request(step, step);
    commit_copies();
  }
  const int out_row = first_row + threadIdx.x % kRows;
  const u16 row_bias = bias && out_row < rows ? __ldcg(bias + out_row) : 0;

  // Walk along K, refilling the stage that the previous step read.
  Sums sums = {};
#pragma unroll kStages
  for (int step = 0, stage = 0, spent = kStages - 1; step < kSteps; ++step) {
    wait_for_copies<kStages - 2>();
    sync_team(team);
    if (const int ahead = step + kStages - 1; ahead < steps) {
      weights.request(ahead, spent);
      activations.request(ahead, spent);
    }
    commit_copies();
    if (kTiles % kTeams == 0 || step < steps) {
      multiply_tile(sums, weights, activations, team + step * kTeams, stage);
    }
    spent = stage;
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }

  // Add up the teams.
  const auto table = [&](u32 team) { return reinterpret_cast<float*>(shared + team * kTeamBytes); };
  sync_team(team);
  store_sums(table(team), sums, warp);
  __syncthreads();
  if (out_row >= rows) return;
#pragma unroll 2
  for (int token = threadIdx.x / kRows; token < tokens; token += kThreads / kRows) {
    float total = 0;
#pragma unroll
    for (int t = 0; t < kTeams; ++t) total += table(t)[token * kSumsStride + threadIdx.x % kRows];
    y[(first_token + token) * rows + out_row] = narrow(total + widen(row_bias));
  }
}
