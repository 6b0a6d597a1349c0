// What differs between 16-bit and 8-bit activations, so that each main loop serves both.
//
// A step takes 128 bytes of each token and four tensor core operands of each strip: one tile along
// K at 16 bits, and two at 8. Needs kActivationBits, kActivationType and kWarpStrips.
#pragma once

#include "folding.cuh"

constexpr bool kInt8 = kActivationBits == 8;
constexpr int kOperandType = kInt8 ? kSigned8 : kActivationType;
constexpr int kStepTiles = kInt8 ? 2 : 1;
constexpr int kSteps = ceil_div(kTiles, kStepTiles);

// Activations move as 16-bit elements, whatever they hold.
constexpr int kStepElements = 64;
constexpr int kRowStride = kInt8 ? ceil_div(kColumns, 32) * 16 : ceil_div(kColumns, 8) * 8;

static_assert(!kInt8 || kHasGains, "folding needs each row's gain");
static_assert(!kInt8 || kColumns <= 1 << 17, "127 * 127 * K fits an accumulator");

template <bool kIntegers>
struct AccumulatorOf {
  using Type = float;
};
template <>
struct AccumulatorOf<true> {
  using Type = int;
};
using Accumulator = AccumulatorOf<kInt8>::Type;

// A lane's share of one strip in one step, which `load` takes from its places in shared memory.
template <bool kIntegers>
struct PackedStepOf : PackedTile {
  __device__ void load(u32 codes_at, u32 scales_at, u32 zeros_at, u32) {
    codes = load_shared<kLaneWords>(codes_at);
    scales = load_shared<kTileScaleWords>(scales_at);
#pragma unroll
    for (int word = 0; word < kTileZeroWords; ++word)
      zeros.at[word] = kSymmetric ? 0 : load_shared<1>(zeros_at + word * 32).at[0];
  }

  __device__ Words<4> operand(u32 step, int index, const RowTerms&) const {
    return PackedTile::operand(step, index);
  }
};

template <>
struct PackedStepOf<true> : PackedRuns {
  __device__ void load(u32 codes_at, u32 scales_at, u32 zeros_at, u32 to_second_tile) {
    codes[0] = load_shared<kLaneWords>(codes_at);
    codes[1] = load_shared<kLaneWords>(codes_at + to_second_tile);
    scales = load_shared<kRunScaleWords>(scales_at);
    zeros = kSymmetric ? 0 : load_shared<1>(zeros_at).at[0];
  }
};

using PackedStep = PackedStepOf<kInt8>;

using WarpRows = RowTerms[kWarpStrips];

__device__ inline RowTerms row_terms_of(const char* strip, u32 g) {
  return {kFp4 ? row_floats(strip, kRowScalesStart, g) : Floats<2>{},
          kInt8 ? row_floats(strip, kGainsStart, g) : Floats<2>{}};
}

// What a row's accumulators lack. In INT8 that takes its gain off: a weight's code is 256 in fixed
// point, and two rotations make a product four times too large.
__device__ inline float row_scale(const RowTerms& rows, int half) {
  return kInt8 ? __fdiv_rn(64, rows.gains.at[half]) : kFp4 ? rows.scales.at[half] : 1;
}

// `place_of` tells where each of the warp's strips lies in the matrix.
template <typename PlaceOf>
__device__ inline void load_row_terms(WarpRows& rows, const char* matrix, PlaceOf place_of) {
#pragma unroll
  for (int s = 0; s < kWarpStrips; ++s) {
    rows[s] = row_terms_of(matrix + i64(place_of(s)) * kStripBytes, threadIdx.x % 32 / 4);
  }
}

// What an epilogue multiplies a token's accumulators by.
__device__ inline float load_token_scale(const float* scales, i64 token) {
  return kInt8 ? load_fresh_cached(scales + token) : 1;
}
