// How codes become INT8 operands: rotated in fours, and folded with their block's scale under one
// gain a row. `folding.py` says why, and does the same arithmetic.
//
// `wgmma` leaves the other instructions about half of the cycles, so each one counts here. A word
// holds two weights in fixed point, of which the high bytes are kept. It is exact modulo 2^32,
// whatever overflows on the way, so one multiply-add rotates, scales and rounds a pair.
#pragma once

#include "weights.cuh"

// A tie goes up in the low half and down in the high one, so that a row has no bias.
constexpr u32 kRounder = 0x007f0080;

// Row g + 8 has the odd pairs, which are read where they lie if their ratio can spare the bits.
constexpr u32 kOddCodePlace = kBits <= 4 && !kFp4 ? kBits : 0;

constexpr int kRunBlocks = ceil_div(32, kBlockSize);
constexpr int kRunScaleWords = ceil_div(kRunBlocks, kWordScales);

// Twice an FP4 value is a whole number. Added to this float16, 1036, it makes an integer code.
constexpr u32 kFp4Zero = 0x640c;

__device__ inline u32 integer_codes(const Words<kLaneWords>& words, int pair) {
  if constexpr (kFp4) {
    const u32 values = tiny_values<kFloat16>(words.at[pair / 4], pair % 4);
    return fma_pair<kFloat16>(values, 0x7800 * kBothHalves, kFp4Zero * kBothHalves);  // by 2^15
  } else {
    return codes_of<kOddCodePlace>([&](u32 word) { return words.at[word]; }, pair) &
           kCodeMask * kBothHalves << pair % 2 * kOddCodePlace;
  }
}

// One row's block: a pair of weights is `ratio * (sums - 2 * codes) + offset`.
struct Fold {
  u32 ratio, offset;

  __device__ static Fold of(u32 scale_word, u32 zero_word, u32 block, const RowTerms& rows,
                            int half) {
    const u32 place = half * kOddCodePlace;
    const float scale = kFp4 ? whole_scale(scale_word, block, half, rows.scales.at[half] / 2)
                             : widen_half<kScaleType>(scale_word, half);
    const u32 ratio = __float2int_rn(scale * (rows.gains.at[half] / (1 << place)));
    const u32 own = zero_word >> block % kWordZeros * kZeroBits >> half * 16 & kCodeMask;
    const u32 zero = kFp4 ? kFp4Zero : kSymmetric ? 1 << (kBits - 1) : own;
    return {ratio, kRounder - ratio * zero * (2 * kBothHalves << place)};
  }

  __device__ Fold from_lane_of_quad(int lane) const {
    return {__shfl_sync(0xffffffff, ratio, lane, 4), __shfl_sync(0xffffffff, offset, lane, 4)};
  }

  // Four weights, from pairs `2 * side` and `2 * side + 1` of a row's four in a run of 32.
  __device__ u32 apply(const u32 (&codes)[4], int side) const {
    const u32 own = codes[2 * side] + codes[2 * side + 1];
    const u32 sums = kRunBlocks == 1 ? codes[0] + codes[1] + codes[2] + codes[3]
                                     : own + __byte_perm(own, 0, 0x1032);
    const u32 common = multiply_add(ratio, sums, offset), twice = -(2 * ratio);
    return __byte_perm(multiply_add(twice, codes[2 * side], common),
                       multiply_add(twice, codes[2 * side + 1], common), 0x7531);
  }
};

// A lane's share of two tiles, still packed. Those make four runs of 32 columns, and the four lanes
// that have the same rows each work out the `Fold`s of one run for all.
struct PackedRuns {
  Words<kLaneWords> codes[2];
  Words<kRunScaleWords> scales;  // of this lane's run
  u32 zeros;

  __device__ static u32 own_part() { return threadIdx.x % 4 / 2; }
  __device__ static u32 own_block() { return threadIdx.x % 2 * 32 / kBlockSize; }  // of that tile

  // A run as the register operand of `mma` or `wgmma`. A lane keeps the columns that it has at 16
  // bits, and `quantize.cuh` orders x to match.
  __device__ Words<4> operand(u32 step, int run, const RowTerms& rows) const {
    const u32 block = first_block(2 * step + own_part()) + own_block();
    Words<4> weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = integer_codes(codes[run / 2], run % 2 * 8 + i * 2 + half);
      Fold fold;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (side < kRunBlocks) {
          fold = Fold::of(scales.at[side % kRunScaleWords], zeros, block + side, rows, half)
                     .from_lane_of_quad(run);
        }
        weights.at[2 * side + half] = fold.apply(pairs, side);
      }
    }
    return weights;
  }
};
