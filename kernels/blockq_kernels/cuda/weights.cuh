// Where a strip keeps its codes, scales and zero points, and how they become weights.
// `layout.py` writes these bytes and has the picture.
// Needs the `layout_constants` of `ops/launch.py`.
#pragma once

#include "e2m1.cuh"

constexpr int kStripRows = 16;
constexpr int kTileColumns = 64;
constexpr int kTiles = ceil_div(kColumns, kTileColumns);
constexpr int kTileBytes = kStripRows * kTileColumns * kBits / 8;
constexpr int kLaneWords = kTileBytes / 32 / 4;
constexpr int kZeroBits = kBits <= 2 ? 2 : kBits <= 4 ? 4 : 8;

// The blocks that one word serves.
constexpr int kWordScales = kFp4 ? 2 : 1;
constexpr int kWordZeros = 16 / kZeroBits;

// In each of these two couples, one is 1.
constexpr int kTileBlocks = ceil_div(kTileColumns, kBlockSize);
constexpr int kBlockTiles = ceil_div(kBlockSize, kTileColumns);
constexpr int kTileZeroWords = ceil_div(kTileBlocks, kWordZeros);
constexpr int kZeroWordTiles = ceil_div(kWordZeros * kBlockSize, kTileColumns);
constexpr int kTileScaleWords = kTileBlocks / kWordScales;

constexpr int kBlocks = ceil_div(kTiles * kTileColumns, kBlockSize);
constexpr int kScalesStart = kTiles * kTileBytes;
constexpr int kZerosStart = kScalesStart + kBlocks / kWordScales * 8 * 4;
constexpr int kZeroWords = kSymmetric ? 0 : ceil_div(kBlocks, kWordZeros);
constexpr int kRowScalesStart = kZerosStart + kZeroWords * 8 * 4;
constexpr int kGainsStart = kRowScalesStart + (kFp4 ? kStripRows * 4 : 0);
constexpr int kLeftStart = kGainsStart + (kHasGains ? kStripRows * 4 : 0);

static_assert(!kFp4 || (kBits == 4 && kSymmetric && kTileBlocks > 1), "a tile has words of scales");
static_assert(kStripBytes == kLeftStart + kStripRows * kRank * 2, "layout.py disagrees");

// ---- Byte offsets in a strip. `g` stands for rows g and g + 8. ----

__device__ inline u32 first_block(u32 tile) { return tile / kBlockTiles * kTileBlocks; }

__device__ inline u32 codes_offset(u32 tile, u32 lane) {
  return tile * kTileBytes + lane * kLaneWords * 4;
}

__device__ inline u32 scales_offset(u32 tile, u32 g) {
  return kScalesStart + (first_block(tile) / kWordScales * 8 + g * kTileScaleWords) * 4;
}

__device__ inline u32 zeros_offset(u32 block, u32 g) {
  return kZerosStart + (block / kWordZeros * 8 + g) * 4;
}

// Of the section at `start`: the row scales or the gains.
__device__ inline Floats<2> row_floats(const char* strip, int start, u32 g) {
  return reinterpret_cast<const Floats<2>*>(strip + start)[g];
}

// ---- The low-rank correction ----

__device__ inline const u16* left_factor(const char* matrix, i64 row) {
  const char* strip = matrix + row / kStripRows * kStripBytes;
  return reinterpret_cast<const u16*>(strip + kLeftStart) + row % kStripRows * kRank;
}

// ---- Decoding, into floats of the scales' type ----

constexpr int kMantissaBits = mantissa_bits(kScaleType);
constexpr u32 kCodeMask = (1 << kBits) - 1;

// A word with pair number `pair` of a lane's 16 at bit 0 of its halves, or at kOdd if that is odd.
// `word_at` gives the lane's words. A pair that spans two comes from the bytes between them.
template <u32 kOdd, typename WordAt>
__device__ inline u32 codes_of(WordAt word_at, u32 pair) {
  const u32 first = pair * kBits - pair % 2 * kOdd, word = first / 16, bit = first % 16;
  if (16 % kBits == 0 || bit + kOdd + kBits <= 16) return word_at(word) >> bit;
  return __byte_perm(word_at(word), word_at(word + 1), 0x6341) >> (bit - 8);
}

// The float whose bit number `place` is worth 1. For place 0 that is 128 in BF16 and 1024 in FP16.
// With a code set at that place, it is the number magic + code.
__device__ constexpr u32 magic(u32 place) {
  return (kScaleType == kBfloat16 ? 0x4300 : 0x6400) - (place << kMantissaBits);
}

// Where the mantissa has room for two codes, odd pairs are read where they lie, saving a shift.
constexpr u32 kOddPlace = 2 * kBits <= kMantissaBits ? kBits : 0;

// The codes at these places in the halves of a word, as exact floats that are each off by a
// constant. `signs` negates them.
__device__ inline u32 biased(u32 word, u32 low_place, u32 high_place, u32 signs = 0) {
  if constexpr (kBits <= kMantissaBits) {
    return mask_and_flip(word, kCodeMask << low_place | kCodeMask << high_place << 16,
                         magic(low_place) | magic(high_place) << 16 | signs);
  } else {
    // Eight bits overflow BF16's mantissa, so the top one picks what to subtract from the rest:
    // (128 + low seven) - (top ? 128 : 256) = code - 128.
    return add_pair<kScaleType>(
        mask_and_flip(word, 0x7f * kBothHalves, 0x4300 * kBothHalves ^ signs),
        mask_and_flip(word, 0x80 * kBothHalves, 0xc380 * kBothHalves ^ signs));
  }
}

// One block of rows g and g + 8, whose numbers lie in the low and high halves.
template <bool kFloats>
struct BlockDecoderOf {
  u32 scales;
  u32 offsets;  // what takes a biased code to code - zero point

  __device__ BlockDecoderOf(u32 scale_word, u32 zero_word, u32 block) : scales(scale_word) {
    const u32 zeros =
        kSymmetric ? kBothHalves << (kBits - 1) : zero_word >> block % kWordZeros * kZeroBits;
    // Row g + 8 has the odd pairs, so its zero point moves to their place.
    offsets = biased(kOddPlace ? __byte_perm(zeros, zeros << kOddPlace, 0x7610) : zeros, 0,
                     kOddPlace, kSigns);
  }

  // Two neighbouring weights. Even pairs are of row g.
  // The subtraction is exact, so a weight is rounded once, as the reference rounds it.
  template <typename WordAt>
  __device__ u32 decode(WordAt word_at, u32 pair) const {
    const u32 half = pair % 2, place = half * kOddPlace;
    const u32 codes = biased(codes_of<kOddPlace>(word_at, pair), place, place);
    return multiply_pair<kScaleType>(add_pair<kScaleType>(codes, broadcast_half(offsets, half)),
                                     broadcast_half(scales, half));
  }
};

// FP4's weights are exact, and still lack their row's scale.
template <>
struct BlockDecoderOf<true> {
  u32 scales;

  __device__ BlockDecoderOf(u32 scale_word, u32, u32 block)
      : scales(huge_scales<kScaleType>(scale_word, block)) {}

  template <typename WordAt>
  __device__ u32 decode(WordAt word_at, u32 pair) const {
    return multiply_pair<kScaleType>(tiny_values<kScaleType>(word_at(pair / 4), pair % 4),
                                     broadcast_half(scales, pair % 2));
  }
};

using BlockDecoder = BlockDecoderOf<kFp4>;

// A lane's share of one tile, still packed.
struct PackedTile {
  Words<kLaneWords> codes;
  Words<kTileScaleWords> scales;
  Words<kTileZeroWords> zeros;

  // Columns 16 * index to 16 * index + 15, as the register operand of `mma` or `wgmma`.
  __device__ Words<4> operand(u32 tile, int index) const {
    const int block = index * 16 / kBlockSize;
    const BlockDecoder decoder(scales.at[block / kWordScales], zeros.at[block / kWordZeros],
                               first_block(tile) + block);
    Words<4> weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights.at[i] = decoder.decode([&](u32 word) { return codes.at[word]; }, index * 4 + i);
    }
    return weights;
  }
};

// What rows g and g + 8 have beside their blocks.
struct RowTerms {
  Floats<2> scales;  // in FP4
  Floats<2> gains;   // in INT8
};
