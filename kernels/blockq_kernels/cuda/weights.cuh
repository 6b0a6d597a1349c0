// Where a strip keeps its codes, scales and zero points, and how they become weights.
// `layout.py` writes these bytes and has the picture.
// Needs kColumns, kBits, kBlockSize, kSymmetric and kStripBytes.
#pragma once

#include "ptx.cuh"

constexpr int kStripRows = 16;
constexpr int kTileColumns = 64;
constexpr int kTiles = ceil_div(kColumns, kTileColumns);
constexpr int kTileBytes = kStripRows * kTileColumns * kBits / 8;
constexpr int kWordPairs = 16 / kBits;
constexpr int kLaneWords = kTileBytes / 32 / 4;

// One of these two is 1.
constexpr int kTileBlocks = ceil_div(kTileColumns, kBlockSize);
constexpr int kBlockTiles = ceil_div(kBlockSize, kTileColumns);
constexpr int kBlocks = ceil_div(kTiles * kTileColumns, kBlockSize);

constexpr int kScalesStart = kTiles * kTileBytes;
constexpr int kZerosStart = kScalesStart + kBlocks * 8 * 4;
constexpr int kZeroWords = kSymmetric ? 0 : ceil_div(kBlocks, kWordPairs);

static_assert(kBits == 4, "there is no decoder for this width");
static_assert(kStripBytes == kZerosStart + kZeroWords * 8 * 4, "layout.py disagrees");

// ---- Byte offsets in a strip. `g` stands for rows g and g + 8. ----

__device__ inline u32 first_block(u32 tile) { return tile / kBlockTiles * kTileBlocks; }

__device__ inline u32 codes_offset(u32 tile, u32 lane) {
  return tile * kTileBytes + lane * kLaneWords * 4;
}

__device__ inline u32 scales_offset(u32 tile, u32 g) {
  return kScalesStart + (first_block(tile) * 8 + g * kTileBlocks) * 4;
}

__device__ inline u32 zeros_offset(u32 block, u32 g) {
  return kZerosStart + (block / kWordPairs * 8 + g) * 4;
}

// ---- Decoding ----

// The power of two at which a float's last place is worth 1: 128 in BF16, 1024 in FP16.
// With a code in its low bits, it is the number kMagic + code.
constexpr u32 kMagic = kBfloat16 ? 0x43004300 : 0x64006400;
constexpr u32 kSigns = 0x80008000;
constexpr u32 kPairMask = ((1 << kBits) - 1) * 0x00010001;
constexpr u32 kMiddleCodes = (1 << (kBits - 1)) * 0x00010001;

// The grid of one block, for rows g and g + 8 in the low and high halves.
struct Grid {
  u32 scales;
  u32 offsets;  // -(kMagic + zero point)

  __device__ Grid(u32 scale_pair, u32 zero_word, u32 block) : scales(scale_pair) {
    offsets = kSymmetric ? kSigns | kMagic | kMiddleCodes
                         : mask_and_set(zero_word >> block % kWordPairs * kBits, kPairMask,
                                        kSigns | kMagic);
  }

  // Two neighbouring weights, from pair number `pair` of a word. Even pairs are of row g.
  // The subtraction is exact, so a weight is rounded once, as the reference rounds it.
  __device__ u32 decode(u32 word, u32 pair) const {
    const u32 codes = mask_and_set(word >> pair % kWordPairs * kBits, kPairMask, kMagic);
    const u32 steps = add_pair(codes, kSymmetric ? offsets : broadcast_half(offsets, pair % 2));
    return multiply_pair(steps, broadcast_half(scales, pair % 2));
  }
};

// A lane's share of one tile, still packed.
struct PackedTile {
  Words<kLaneWords> codes;
  Words<kTileBlocks> scales;
  u32 zeros;

  // Columns 16 * index to 16 * index + 15, as the register operand of `mma` or `wgmma`.
  __device__ Words<4> operand(u32 tile, int index) const {
    const int block = index * 16 / kBlockSize;
    const Grid grid(scales.at[block], zeros, first_block(tile) + block);
    Words<4> weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = index * 4 + i;
      weights.at[i] = grid.decode(codes.at[pair / kWordPairs], pair);
    }
    return weights;
  }
};
