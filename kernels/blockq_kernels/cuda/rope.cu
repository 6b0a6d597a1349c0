// All that lies between the qkv GEMM and attention: the RMS norm of each query and key head, RoPE,
// and the write of keys and values to their slots of a paged cache.
//
// A thread holds eight neighbouring columns of one head, so the norm and the exchange with the
// other half of a rotated pair stay within a warp. Everything is FP32 until the one rounding.

#include "ptx/sm90.cuh"

constexpr int kHeads = kQueryHeads + 2 * kKvHeads;
constexpr int kPairs = kRotated / 2;

static_assert(kHeadSize % 8 == 0 && kHeadSize <= 8 * kHeadThreads, "a thread moves 16 bytes");
static_assert(32 % kHeadThreads == 0, "a head is within one warp");
static_assert(kPairs % 8 == 0, "a thread's columns are in one half, and so are their angles");

// The cosines, or the sines, of the eight columns from `column`.
__device__ inline Floats<8> load_angles(const u16* row, u32 column) {
  const u32 first = kAnglePerColumn ? column : kInterleaved ? column / 2 : column % kPairs;
  const Halves<8> loaded = load_fresh(reinterpret_cast<const Halves<8>*>(row) + first / 8);
  Floats<8> angles;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u16 shared_by_two = first % 8 ? loaded.at[4 + i / 2] : loaded.at[i / 2];
    angles.at[i] =
        widen<kActivationType>(kInterleaved && !kAnglePerColumn ? shared_by_two : loaded.at[i]);
  }
  return angles;
}

__device__ inline void normalize(Floats<8>& x, const Halves<8>& weight, bool is_normed) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) squares += x.at[i] * x.at[i];
  const float mean = lanes_sum<kHeadThreads>(squares) / kHeadSize;
  const float factor = rsqrtf(mean + __int_as_float(kEpsilonBits));
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (is_normed) x.at[i] *= factor * widen<kActivationType>(weight.at[i]);
  }
}

// For each column, the other one of its pair, with the sign that the sine takes.
__device__ inline Floats<8> partners(const Floats<8>& x, u32 column) {
  const u32 other_half = (column < kPairs ? column + kPairs : column - kPairs) / 8;
  Floats<8> others;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float other =
        kInterleaved ? x.at[i ^ 1] : __shfl_sync(0xffffffff, x.at[i], other_half, kHeadThreads);
    others.at[i] = (kInterleaved ? i % 2 == 0 : column < kPairs) ? -other : other;
  }
  return others;
}

// FP8 is made of the 16-bit values, as it would be in a step of its own.
template <bool kFp8>
__device__ inline void store(char* target, i64 index, const Floats<8>& x, float scale) {
  Words<4> pairs;
  Halves<4> bytes;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 pair = pairs.at[i] = narrow_pair<kActivationType>(x.at[2 * i], x.at[2 * i + 1]);
    if (kFp8) {
      bytes.at[i] = narrow_pair_to_e4m3(widen_half<kActivationType>(pair, 0) / scale,
                                        widen_half<kActivationType>(pair, 1) / scale);
    }
  }
  if (kFp8) {
    *reinterpret_cast<Halves<4>*>(target + index) = bytes;
  } else {
    *reinterpret_cast<Words<4>*>(target + 2 * index) = pairs;
  }
}

// Without `positions`, token t has row t of the angles. Tokens past `slot_count` are padding, as
// are those with a negative slot. The cache is [block][head][token][key, value], by its strides.
extern "C" __global__ void __launch_bounds__(kThreads)
    rope(const Halves<8>* qkv, i64 tokens, const i64* positions, const u16* cosines,
         const u16* sines, const Halves<8>* query_weight, const Halves<8>* key_weight,
         char* queries, const float* query_scale, const i64* slots, i64 slot_count, char* cache,
         i64 block_size, i64 block_stride, i64 head_stride, i64 token_stride,
         const float* key_scale, const float* value_scale) {
  const u32 index = blockIdx.x * (kThreads / kHeadThreads) + threadIdx.x / kHeadThreads;
  const u32 token = index / kHeads, head = index % kHeads, column = threadIdx.x % kHeadThreads * 8;
  const bool is_query = head < kQueryHeads, is_value = head >= kQueryHeads + kKvHeads;
  const bool exists = token < tokens && column < kHeadSize;
  const bool is_rotated = exists && !is_value && column < kRotated;

  Halves<8> weight = {};
  if (kNormed && exists) weight = load_fresh((is_query ? query_weight : key_weight) + column / 8);
  pdl_wait();

  // Every load that can comes before the first use of any.
  const i64 position = positions && is_rotated ? load_fresh(positions + token) : token;
  const i64 slot = exists && !is_query && token < slot_count ? load_fresh(slots + token) : -1;
  const float* own_scale = is_query ? query_scale : is_value ? value_scale : key_scale;
  const float scale = own_scale ? load_fresh(own_scale) : 1;
  Halves<8> loaded = {};
  if (exists) loaded = load_fresh(qkv + (i64(index) * kHeadSize + column) / 8);
  Floats<8> cosine = {}, sine = {};
  if (is_rotated) {
    cosine = load_angles(cosines + position * kRotated, column);
    sine = load_angles(sines + position * kRotated, column);
  }

  Floats<8> x;
#pragma unroll
  for (int i = 0; i < 8; ++i) x.at[i] = widen<kActivationType>(loaded.at[i]);
  if (kNormed) normalize(x, weight, !is_value);
  const Floats<8> others = partners(x, column);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (is_rotated) x.at[i] = x.at[i] * cosine.at[i] + others.at[i] * sine.at[i];
  }

  if (exists && is_query) {
    store<kFp8Queries>(queries, (i64(token) * kQueryHeads + head) * kHeadSize + column, x, scale);
  } else if (slot >= 0) {
    const u32 block = u32(slot) / u32(block_size), place = u32(slot) % u32(block_size);
    const i64 row =
        block * block_stride + (head - kQueryHeads) % kKvHeads * head_stride + place * token_stride;
    store<kFp8Cache>(cache, row + is_value * kHeadSize + column, x, scale);
  }
}
