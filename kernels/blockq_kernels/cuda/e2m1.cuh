// FP4 codes and their 8-bit scales, as pairs of 16-bit floats. `e2m1.py` makes those scales.
//
// A code's bits, moved to where a float keeps its sign and its last exponent and first mantissa
// bits, are its value among that type's smallest numbers. A scale lies among the largest, so their
// product is exact, and the same in both types.
#pragma once

#include "ptx/sm80.cuh"

constexpr u32 kBothHalves = 0x00010001;
constexpr u32 kSigns = 0x8000 * kBothHalves;

__device__ constexpr u32 mantissa_bits(int type) { return type == kBfloat16 ? 7 : 10; }

// Pair number `pair` of a word's four, times 2^-126 in BF16 and 2^-14 in FP16.
template <int kType>
__device__ inline u32 tiny_values(u32 word, u32 pair) {
  constexpr u32 kPlace = mantissa_bits(kType) - 1;
  constexpr u32 kMagnitudes = 7 * kBothHalves << kPlace;
  const u32 lowered = word >> (12 - kPlace);
  if (pair == 3) return mask_and_flip(word, kSigns, lowered & kMagnitudes);

  // One multiply-add moves a code up to its place, and carries its sign on to the top. A second
  // copy, which overflows or is masked, keeps ptxas from making it a shift on the masks' pipe.
  constexpr u32 kCarrier = kSigns - (8 * kBothHalves << kPlace);
  const u32 place = pair == 2 ? kPlace - 4 : 4 * pair;
  const u32 codes = (pair == 2 ? lowered : word) & 15 * kBothHalves << place;
  const u32 copies = 1u << (kPlace - place) | 1u << (32 - place) % 32;
  return multiply_add(codes, copies, kCarrier) & (kSigns | kMagnitudes);
}

// The scales of one of a word's two blocks: as they were packed in FP16, and times 2^112 in BF16.
template <int kType>
__device__ inline u32 huge_scales(u32 word, u32 block) {
  constexpr u32 kPlace = mantissa_bits(kType) - 3;
  return mask_and_flip(block % 2 ? word >> (8 - kPlace) : word << kPlace,
                       0xff * kBothHalves << kPlace, kType == kBfloat16 ? 0x7000 * kBothHalves : 0);
}

// What a code's value is multiplied by in row g, or with `half` in row g + 8.
__device__ inline float whole_scale(u32 word, u32 block, u32 half, float row_scale) {
  return widen_half<kFloat16>(huge_scales<kFloat16>(word, block), half) * (row_scale / (1 << 14));
}
