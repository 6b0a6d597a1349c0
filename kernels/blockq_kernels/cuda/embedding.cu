// Rows of a packed matrix as 16-bit floats: the embedding lookup, and without ids, dequantization.
//
// A warp writes kCtaColumns of one row, 16 bytes a lane at a time. Those eight weights are the
// same pair in each of the four lanes that hold the row in `mma` order.

#include "weights.cuh"

constexpr int kSpans = ceil_div(kColumns, kCtaColumns);
constexpr int kPasses = ceil_div(kColumns < kCtaColumns ? kColumns : kCtaColumns, 32 * 8);

static_assert(kCtaColumns % (32 * 8) == 0, "a warp covers 256 columns in a pass");

__device__ inline u32 word_at(const char* strip, u32 offset) {
  return __ldg(reinterpret_cast<const u32*>(strip + offset));
}

__device__ inline Words<4> decode_eight(const char* strip, u32 row_in_strip, u32 column) {
  const u32 g = row_in_strip % 8, tile = column / kTileColumns, block = column / kBlockSize;
  const u32 pair = column % kTileColumns / 8 * 2 + row_in_strip / 8;
  const u32 scales = word_at(strip, scales_offset(tile, g) + block % kTileBlocks / kWordScales * 4);
  const u32 zeros = kSymmetric ? 0 : word_at(strip, zeros_offset(block, g));
  Words<4> weights;
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const u32 first = codes_offset(tile, 4 * g + t);
    const auto own_word = [&](u32 word) { return word_at(strip, first + word * 4); };
    if constexpr (kFp4) {  // in the order of `Fields.whole_scales`
      const u32 row_scale = word_at(strip, kRowScalesStart + (2 * g + pair % 2) * 4);
      const float scale = whole_scale(scales, block, pair % 2, __uint_as_float(row_scale));
      const u32 values = tiny_values<kFloat16>(own_word(pair / 4), pair % 4);
      const auto weight = [&](int i) {
        return widen_half<kFloat16>(values, i) * (1 << 14) * scale;
      };
      weights.at[t] = narrow_pair<kScaleType>(weight(0), weight(1));
    } else {
      weights.at[t] = BlockDecoder(scales, zeros, block).decode(own_word, pair);
    }
  }
  return weights;
}

// The terms come in the order of `reference.py`, so that every bit agrees.
__device__ inline Words<4> corrected(Words<4> weights, const u16* left, const u16* basis,
                                     u32 column) {
  float totals[8];
  const auto basis_at = [&](int index, int i) {
    return widen<kScaleType>(__ldg(basis + index * kColumns + min(column + i, kColumns - 1)));
  };
#pragma unroll
  for (int i = 0; i < 8; ++i)
    totals[i] = widen<kScaleType>(weights.at[i / 2] >> i % 2 * 16) + basis_at(kRank, i);
#pragma unroll 8
  for (int index = 0; index < kRank; ++index) {
    const float factor = widen<kScaleType>(__ldg(left + index));
#pragma unroll
    for (int i = 0; i < 8; ++i) totals[i] += factor * basis_at(index, i);
  }
#pragma unroll
  for (int t = 0; t < 4; ++t)
    weights.at[t] = narrow<kScaleType>(totals[2 * t]) | narrow<kScaleType>(totals[2 * t + 1]) << 16;
  return weights;
}

extern "C" __global__ void __launch_bounds__(kCtaRows * 32)
    embedding(const char* table, const void* ids, u16* out, i64 id_bytes, i64 out_stride, i64 count,
              i64 rows) {
  const i64 out_row = i64(blockIdx.x / kSpans) * kCtaRows + threadIdx.x / 32;
  const u32 first_column = blockIdx.x % kSpans * kCtaColumns + threadIdx.x % 32 * 8;

  pdl_wait();
  if (out_row >= count) return;

  i64 row = id_bytes == 8   ? load_fresh(static_cast<const i64*>(ids) + out_row)
            : id_bytes == 4 ? load_fresh(static_cast<const int*>(ids) + out_row)
                            : out_row;
  if (row < 0) row += rows;
  const bool found = 0 <= row && row < rows;
  if (!found) row = 0;
  const char* strip = table + row / kStripRows * kStripBytes;

  // Every load is issued before the first store. Lanes past the end reread column 0.
  Words<4> weights[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const u32 column = first_column + pass * 32 * 8;
    weights[pass] = decode_eight(strip, row % kStripRows, column < kColumns ? column : 0);
    if constexpr (kRank > 0) {
      const char* basis = table + (rows + kStripRows - 1) / kStripRows * kStripBytes;
      weights[pass] = corrected(weights[pass], left_factor(table, row),
                                reinterpret_cast<const u16*>(basis), column);
    }
  }

#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const u32 column = first_column + pass * 32 * 8;
    const Words<4> eight = found ? weights[pass] : Words<4>{};
    u16* target = out + out_row * out_stride + column;
    if constexpr (kColumns % 8 == 0) {
      if (column < kColumns) *reinterpret_cast<Words<4>*>(target) = eight;
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (column + i < kColumns) target[i] = eight.at[i / 2] >> i % 2 * 16;
      }
    }
  }
}
