// Rings of tiles in shared memory, filled by `cp.async` ahead of their use.
//
// Both walk along K from `first_tile`, kStride tiles a step. A thread works out its addresses once,
// so that each step only adds constants to them.
#pragma once

#include "weights.cuh"

// Tiles of kStrips neighbouring strips, private to one warp. A stage is
//
//     | codes of each strip | scales of each strip | zero points of each strip |
template <int kStrips, int kStride>
struct WeightRing {
  static constexpr int kScaleBytes = kTileBlocks * 32;
  static constexpr int kZeroBytes = kSymmetric ? 0 : 32;
  static constexpr int kScalesAt = kStrips * kTileBytes;
  static constexpr int kZerosAt = kScalesAt + kStrips * kScaleBytes;
  static constexpr int kStageBytes = kZerosAt + kStrips * kZeroBytes;
  static constexpr int kZeroWordTiles = kWordPairs * kBlockSize / kTileColumns;

  static_assert(kStrips * kScaleBytes <= 32 * 16,
                "one copy a lane brings the scales of all strips");

  const char *codes, *scales, *zeros;      // what this lane copies at step 0
  u32 by_lane, by_row_pair, by_zero_pair;  // its places in stage 0
  u32 lane, first_tile;

  __device__ WeightRing(u32 ring, const char* strip, u32 first_tile)
      : lane(threadIdx.x % 32), first_tile(first_tile) {
    const auto spread = [&](u32 bytes) {
      return lane * 16 / bytes * kStripBytes + lane * 16 % bytes;
    };
    codes = pin(strip + codes_offset(first_tile, lane));
    scales = pin(strip + scales_offset(first_tile, 0) + spread(kScaleBytes));
    zeros = pin(strip + zeros_offset(first_block(first_tile), 0) + spread(32));
    by_lane = pin(ring + lane * 16);
    by_row_pair = pin(ring + lane / 4 * kTileBlocks * 4);
    by_zero_pair = pin(ring + lane / 4 * 4);
  }

  __device__ void request(int step, int stage) const {
    const u32 target = by_lane + stage * kStageBytes;
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      copy_async(target + s * kTileBytes,
                 codes + i64(s) * kStripBytes + passed<1>(step) * kTileBytes);
    }
    if (lane * 16 < kStrips * kScaleBytes) {
      copy_async(target + kScalesAt, scales + passed<kBlockTiles>(step) * kScaleBytes);
    }
    if (!kSymmetric && lane * 16 < kStrips * 32) {
      copy_async(target + kZerosAt, zeros + passed<kZeroWordTiles>(step) * kZeroBytes);
    }
  }

  __device__ PackedTile read(int stage, int s) const {
    const u32 at = stage * kStageBytes;
    return {load_shared<kLaneWords>(by_lane + at + s * kTileBytes),
            load_shared<kTileBlocks>(by_row_pair + at + kScalesAt + s * kScaleBytes),
            kSymmetric ? 0 : load_shared<1>(by_zero_pair + at + kZerosAt + s * kZeroBytes).at[0]};
  }

  // How many runs of kRun tiles lie behind. The first form is the second, where it is linear.
  template <int kRun>
  __device__ i64 passed(int step) const {
    if constexpr (kStride % kRun == 0) return i64(step) * (kStride / kRun);
    return (first_tile % kRun + step * kStride) / kRun;
  }
};

// Tiles of kRingTokens rows of x, shared by kRingThreads threads. Absent tokens are not copied:
// whatever lies in their place only reaches sums that are dropped.
template <int kRingTokens, int kRingThreads, int kStride>
struct ActivationRing {
  static constexpr int kRowStride = ceil_div(kColumns, 8) * 8;
  static constexpr int kTokenBytes = kTileColumns * 2;
  static constexpr int kStageBytes = kRingTokens * kTokenBytes;

  const u16* source;  // what this thread copies at step 0
  u32 target;         // and its place in stage 0
  u32 matrix_row;     // the row that this lane names to `ldmatrix`
  int tokens_left, columns_left;

  // `ring` must be a multiple of 128, so that XOR can move within a token.
  __device__ ActivationRing(u32 ring, const u16* x, int tokens, u32 first_tile) {
    const u32 lane = threadIdx.x % 32, token = threadIdx.x % kRingThreads / 8, chunk = lane % 8;
    const int column = first_tile * kTileColumns + chunk * 8;
    source = pin(x + i64(token) * kRowStride + column);
    target = pin(ring + place(token, chunk));
    matrix_row = pin(ring + place(lane % 8, lane / 8));
    tokens_left = tokens - token;
    columns_left = kRowStride - column;
  }

  // Where a stage keeps 16 bytes of a token. The XOR keeps `ldmatrix` free of bank conflicts.
  __device__ static u32 place(u32 token, u32 chunk) {
    return token * kTokenBytes + (chunk ^ token % 8) * 16;
  }

  __device__ void request(int step, int stage) const {
    const i64 column = i64(step) * kStride * kTileColumns;
    const bool exists = kRowStride % kTileColumns == 0 || column < columns_left;
#pragma unroll
    for (int token = 0; token < kRingTokens; token += kRingThreads / 8) {
      if (token >= tokens_left) continue;
      copy_async_or_zero((target ^ token % 8 * 16) + token * kTokenBytes + stage * kStageBytes,
                         source + i64(token) * kRowStride + column, exists);
    }
  }

  // Eight tokens by half a tile, as two `mma` operands.
  __device__ Words<4> read(int stage, int group, int half) const {
    return load_matrices((matrix_row ^ half * 64) + group * 8 * kTokenBytes + stage * kStageBytes);
  }
};
