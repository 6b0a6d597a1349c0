// One token, held by a CTA or a warp, becomes INT8 under one scale: rotated as `folding.cuh`
// rotates weights, and in the order of its operands. In each 16 columns that is
//
//     0 1 8 9   2 3 10 11   4 5 12 13   6 7 14 15
//
// Needs kColumns, kThreads, kActivationType and kRotatedRun.
#pragma once

#include "ptx/sm80.cuh"

constexpr int kCodeChunks = ceil_div(kColumns, 32) * 4;  // of eight codes, in a padded row
constexpr float kLeastPeak = 0x1p-100f;                  // a row of zeros needs a scale too

// From eight neighbouring columns in each thread to its eight places in the operands' order.
__device__ inline Floats<8> rotate(const Halves<8>& chunk) {
  const bool is_odd = threadIdx.x % 2;
  Floats<8> rotated;
#pragma unroll
  for (int word = 0; word < 2; ++word) {
    const auto pair = [&](int i) { return chunk.at[2 * i] | u32(chunk.at[2 * i + 1]) << 16; };
    const u32 traded = __shfl_xor_sync(0xffffffff, is_odd ? pair(word) : pair(word + 2), 1);
    const u32 pairs[2] = {is_odd ? traded : pair(word), is_odd ? pair(word + 2) : traded};

    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = widen<kActivationType>(pairs[i / 2] >> i % 2 * 16);
    const float sums[2] = {values[0] + values[2], values[1] + values[3]};
#pragma unroll
    for (int parity = 0; parity < 2; ++parity) {
      const float others =
          kRotatedRun == 32 ? __shfl_xor_sync(0xffffffff, sums[parity], 2) : sums[1 - parity];
#pragma unroll
      for (int i = parity; i < 4; i += 2) {
        rotated.at[word * 4 + i] = __fmaf_rn(values[i], -2, sums[parity] + others);
      }
    }
  }
  return rotated;
}

__device__ inline u32 round_four(const float* values, float gain) {
  u32 bits[4];  // 1.5 * 2^23 + v ends in the INT8 that is nearest to v
#pragma unroll
  for (int i = 0; i < 4; ++i) bits[i] = __float_as_uint(__fmul_rn(values[i], gain) + 0x1.8p23f);
  return __byte_perm(__byte_perm(bits[0], bits[1], 0x40), __byte_perm(bits[2], bits[3], 0x40),
                     0x5410);
}

template <int kPasses, int kTokenThreads = kThreads>
struct QuantizedToken {
  static_assert(kTokenThreads == kThreads || kTokenThreads == 32);
  static_assert(kPasses * kTokenThreads >= kCodeChunks, "the padding is written too");

  Words<2> own_codes[kPasses];
  float scale;

  __device__ static int own_chunk(int pass) {
    return threadIdx.x % kTokenThreads + pass * kTokenThreads;
  }

  // Every thread of the token calls this, with its own chunks or, past the end, zeros.
  __device__ QuantizedToken(const Halves<8> (&chunks)[kPasses]) {
    __shared__ u32 warp_peaks[kThreads / 32];

    // Magnitudes order as their bits do, and a NaN above all: it reaches the scale.
    Floats<8> rotated[kPasses];
    u32 peak_bits = __float_as_uint(kLeastPeak);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      rotated[pass] = rotate(chunks[pass]);
#pragma unroll
      for (const float value : rotated[pass].at) {
        peak_bits = max(peak_bits, __float_as_uint(value) & 0x7fffffff);
      }
    }
    const float peak = __uint_as_float(
        kTokenThreads == 32 ? warp_max(peak_bits) : cta_max<kThreads>(peak_bits, warp_peaks));

    const float gain = __fdiv_rn(127, peak);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      own_codes[pass] = {round_four(rotated[pass].at, gain),
                         round_four(rotated[pass].at + 4, gain)};
    }
    scale = __fdiv_rn(peak, 127);
  }

  __device__ void store(i64 row, Words<2>* codes, float* scales, float weight = 1) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (own_chunk(pass) < kCodeChunks)
        codes[row * kCodeChunks + own_chunk(pass)] = own_codes[pass];
    }
    if (own_chunk(0) == 0) scales[row] = scale * weight;
  }
};
