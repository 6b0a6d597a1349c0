// Multistage pipelines of tiles in shared memory, filled by `cp.async` ahead of their use.
//
// Both walk along K from a first step, and take one step in every kStride. A thread works out its
// addresses once, so that each step only adds constants to them.
#pragma once

#include "gemm/operands.cuh"

// Where a CTA's strip number `index` lies, in strips from its first. With kGateStrips it takes
// them in turn from a gate and from the up projection, which starts that many strips further on.
__device__ constexpr u32 strip_place(u32 index) {
  return kGateStrips ? index / 2 + index % 2 * kGateStrips : index;
}

// A warp's copy of one section of kStrips strips: their codes, scales or zero points.
// The section is a row of records of kRecordBytes, each of which serves kRecordTiles tiles.
template <int kStrips, int kTileStride, int kRecordBytes, int kRecordTiles>
struct SectionCopy {
  static constexpr int kBytes = kStrips * kRecordBytes;
  static constexpr int kPassBytes = 32 * 16;
  static constexpr int kPasses = ceil_div(kBytes, kPassBytes);

  // After this many passes, a lane is back at the same place of some record.
  static constexpr int kPeriod = kRecordBytes / (kRecordBytes & -kRecordBytes);

  const char* sources[kPasses < kPeriod ? kPasses : kPeriod];  // of this lane's first passes

  __device__ SectionCopy(const char* record) {
    u32 at = threadIdx.x % 32 * 16;
#pragma unroll
    for (const char*& source : sources) source = pin(record + spread(at)), at += kPassBytes;
  }

  // From a place in the stage, where the strips' records adjoin, to its place in the matrix.
  __device__ static constexpr i64 spread(u32 at) {
    return i64(strip_place(at / kRecordBytes)) * kStripBytes + at % kRecordBytes;
  }

  // The record of a step's tile number `part`.
  __device__ void request(u32 target, u32 first_tile, int step, int part, int strips) const {
    // The first form is the second where that is linear, which spares a division in each step.
    const i64 passed = kTileStride % kRecordTiles == 0
                           ? i64(step) * (kTileStride / kRecordTiles) + part / kRecordTiles
                           : (first_tile % kRecordTiles + step * kTileStride + part) / kRecordTiles;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int at = pass * kPassBytes, phase = pass % kPeriod;
      if (at + threadIdx.x % 32 * 16 >= strips * kRecordBytes) continue;
      cp_async(target + at,
               sources[phase] + spread(at - phase * kPassBytes) + passed * kRecordBytes);
    }
  }
};

// Tiles of kStrips strips, which one warp copies. For each tile of its step, a stage has
//
//     | codes of each strip | scales of each strip | zero points of each strip |
template <int kStrips, int kStride>
struct WeightPipeline {
  static constexpr int kScaleBytes = kTileScaleWords * 32;
  static constexpr int kZeroBytes = kTileZeroWords * 32;
  static constexpr int kScalesAt = kStrips * kTileBytes;
  static constexpr int kZerosAt = kScalesAt + kStrips * kScaleBytes;
  static constexpr int kPartBytes = kZerosAt + (kSymmetric ? 0 : kStrips * kZeroBytes);
  static constexpr int kStageBytes = kStepTiles * kPartBytes;

  SectionCopy<kStrips, kStride * kStepTiles, kTileBytes, 1> codes;
  SectionCopy<kStrips, kStride * kStepTiles, kScaleBytes, kBlockTiles> scales;
  SectionCopy<kStrips, kStride * kStepTiles, kZeroBytes, kZeroWordTiles> zeros;
  u32 first_tile;
  u32 target, own_codes, own_scales, own_zeros;  // this lane's places in stage 0

  // This thread reads the share of `lane`, in the strips from number `first_read` on.
  __device__ WeightPipeline(u32 stages, const char* strip, u32 first_tile, u32 first_read = 0,
                            u32 lane = threadIdx.x % 32)
      : codes(strip + codes_offset(first_tile, 0)),
        scales(strip + scales_offset(first_tile, 0)),
        zeros(strip + zeros_offset(first_block(first_tile), 0)),
        first_tile(first_tile) {
    const u32 g = lane / 4;
    target = pin(stages + threadIdx.x % 32 * 16);
    own_codes = pin(stages + first_read * kTileBytes + lane * kLaneWords * 4);
    const u32 part = stages + (kInt8 ? PackedRuns::own_part() * kPartBytes : 0);
    const u32 block = kInt8 ? PackedRuns::own_block() : 0;
    const u32 scale_word = g * kTileScaleWords + block / kWordScales;
    own_scales = pin(part + kScalesAt + first_read * kScaleBytes + scale_word * 4);
    own_zeros = pin(part + kZerosAt + first_read * kZeroBytes + (block / kWordZeros * 8 + g) * 4);
  }

  __device__ u32 first_step() const { return first_tile / kStepTiles; }

  // Only the first `strips` are copied, and no tile past the last: whatever lies in its place
  // becomes integers that meet zeros.
  __device__ void request(int step, int stage, int strips = kStrips) const {
    request_tile<0>(step, stage, strips);
    if constexpr (kStepTiles == 2) {
      const bool exists = kTiles % 2 == 0 || first_step() + step * kStride < kSteps - 1;
      if (exists) request_tile<1>(step, stage, strips);
    }
  }

  __device__ PackedStep read(int stage, int s) const {
    const u32 at = stage * kStageBytes;
    PackedStep packed;
    packed.load(own_codes + at + s * kTileBytes, own_scales + at + s * kScaleBytes,
                own_zeros + at + s * kZeroBytes, kPartBytes);
    return packed;
  }

 private:
  template <int kPart>
  __device__ void request_tile(int step, int stage, int strips) const {
    const u32 at = target + stage * kStageBytes + kPart * kPartBytes;
    codes.request(at, first_tile, step, kPart, strips);
    scales.request(at + kScalesAt, first_tile, step, kPart, strips);
    if constexpr (!kSymmetric) zeros.request(at + kZerosAt, first_tile, step, kPart, strips);
  }
};

// Tiles of kStageTokens rows of x, shared by kCopyThreads threads. Absent tokens are not copied:
// whatever lies in their place only reaches accumulators that are dropped.
template <int kStageTokens, int kCopyThreads, int kStride>
struct ActivationPipeline {
  static constexpr int kTokenBytes = kStepElements * 2;
  static constexpr int kStageBytes = kStageTokens * kTokenBytes;
  static constexpr int kPassTokens = kCopyThreads / 8;
  static constexpr int kPasses = ceil_div(kStageTokens, kPassTokens);

  const u16* source;     // what this thread copies first
  int further[kPasses];  // and from there to its other tokens: constants, if rows are in order
  u32 target;            // the first one's place in stage 0
  u32 matrix_row;        // the row that this lane names to `ldmatrix`
  int tokens_left, columns_left;

  // `stages` must be a multiple of 128, so that XOR can move within a token.
  // `row_of` gives a token's row in x, and may be asked about absent ones.
  template <typename RowOf>
  __device__ ActivationPipeline(u32 stages, const u16* x, int tokens, RowOf row_of,
                                u32 first_step) {
    const u32 lane = threadIdx.x % 32, token = threadIdx.x % kCopyThreads / 8, chunk = lane % 8;
    const int column = first_step * kStepElements + chunk * 8;
    const i64 row = row_of(token);
    source = pin(x + row * kRowStride + column);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      further[pass] = pass ? (row_of(i64(token) + pass * kPassTokens) - row) * kRowStride : 0;
    }
    target = pin(stages + place(token, chunk));
    matrix_row = pin(stages + place(lane % 8 % kStageTokens, lane / 8));
    tokens_left = tokens - token;
    columns_left = kRowStride - column;
  }

  // Where a stage keeps 16 bytes of a token. The XOR keeps `ldmatrix` free of bank conflicts.
  __device__ static u32 place(u32 token, u32 chunk) {
    return token * kTokenBytes + (chunk ^ token % 8) * 16;
  }

  __device__ void request(int step, int stage) const {
    const i64 column = i64(step) * kStride * kStepElements;
    const bool exists = kRowStride % kStepElements == 0 || column < columns_left;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = pass * kPassTokens;
      if (token >= tokens_left) continue;
      cp_async_or_zero((target ^ token % 8 * 16) + token * kTokenBytes + stage * kStageBytes,
                       source + further[pass] + column, exists);
    }
  }

  // Eight tokens by half a step, as two `mma` operands.
  __device__ Words<4> read(int stage, int group, int half) const {
    return load_matrices((matrix_row ^ half * 64) + group * 8 * kTokenBytes + stage * kStageBytes);
  }
};
