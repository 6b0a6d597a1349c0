// Takes the place of `cuda/ptx/sm80.cuh`, which says what each wrapper is for.
#pragma once

#include "builtins.h"

template <int kCount>
struct alignas(kCount % 4 ? 4 * (kCount & -kCount) : 16) Words {
  u32 at[kCount];
};

template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Floats {
  float at[kCount];
};

template <int kCount>
struct alignas(kCount % 8 ? 2 * (kCount & -kCount) : 16) Halves {
  u16 at[kCount];
};

inline Halves<8> as_halves(const Words<4>& words) {
  Halves<8> halves;
  for (int i = 0; i < 8; ++i) halves.at[i] = words.at[i / 2] >> i % 2 * 16;
  return halves;
}

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }

template <typename T>
T* pin(T* pointer) {
  return pointer;
}

inline float pin(float value) { return value; }
inline u32 pin(u32 value) { return value; }
inline int pin(int value) { return value; }

// ---- 16-bit floats, singly and as the two halves of a word ----

enum Type { kFloat16, kBfloat16, kSigned8 };

template <int kType>
constexpr auto kEmulated = kType == kBfloat16 ? emulator::Type::kBf16 : emulator::Type::kF16;

template <int kType>
float widen(u16 value) {
  return emulator::widen(kEmulated<kType>, value);
}

template <int kType>
float widen_half(u32 pair, int half) {
  return widen<kType>(pair >> half * 16);
}

template <int kType>
u16 narrow(float value) {
  return emulator::narrow(kEmulated<kType>, value);
}

template <int kType>
u32 narrow_pair(float low, float high) {
  return narrow<kType>(low) | u32(narrow<kType>(high)) << 16;
}

template <int kType>
u32 fma_pair(u32 a, u32 b, u32 c) {
  const u32 low = emulator::fused_multiply_add(kEmulated<kType>, a, b, c);
  const u32 high = emulator::fused_multiply_add(kEmulated<kType>, a >> 16, b >> 16, c >> 16);
  return low | high << 16;
}

template <int kType>
u32 add_pair(u32 a, u32 b) {
  return fma_pair<kType>(a, kType == kBfloat16 ? 0x3f803f80 : 0x3c003c00, b);
}

template <int kType>
u32 multiply_pair(u32 a, u32 b) {
  return fma_pair<kType>(a, b, 0x80008000);
}

inline u32 broadcast_half(u32 pair, int half) { return u16(half ? pair >> 16 : pair) * 0x10001u; }
inline u32 mask_and_flip(u32 word, u32 mask, u32 bits) { return (word & mask) ^ bits; }
inline u32 multiply_add(u32 a, u32 b, u32 c) { return a * b + c; }

// ---- Reductions ----

template <typename T, typename Combine>
T warp_reduce(T value, Combine combine, int lanes = 32) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  }
  return value;
}

template <int kLanes>
float lanes_sum(float value) {
  return warp_reduce(value, __fadd_rn, kLanes);
}

inline u32 warp_max(u32 value) { return warp_reduce(value, max<u32, u32>); }

template <typename T, int kWarps, typename Combine>
T cta_reduce(T value, T (&of_warps)[kWarps], Combine combine) {
  value = warp_reduce(value, combine);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  T result = 0;
  for (const T each : of_warps) result = combine(result, each);
  return result;
}

template <int kThreads>
float cta_sum(float value, float (&warp_totals)[kThreads / 32]) {
  return cta_reduce(value, warp_totals, __fadd_rn);
}

template <int kThreads>
u32 cta_max(u32 value, u32 (&warp_peaks)[kThreads / 32]) {
  return cta_reduce(value, warp_peaks, max<u32, u32>);
}

// ---- Tensor cores ----

template <int kType>
void mma(float (&acc)[4], const Words<4>& a, u32 b_low, u32 b_high) {
  emulator::mma(kEmulated<kType>, acc, a.at, b_low, b_high);
}

template <int kType>
void mma(int (&acc)[4], const Words<4>& a, u32 b_low, u32 b_high) {
  emulator::mma(emulator::Type::kS8, acc, a.at, b_low, b_high);
}

inline Words<4> load_matrices(u32 shared_address) {
  Words<4> m;
  emulator::load_matrices(m.at, shared_address);
  return m;
}

// ---- Shared memory ----

template <int kCount>
Words<kCount> load_shared(u32 address) {
  return *static_cast<const Words<kCount>*>(__cvta_shared_to_generic(address));
}

inline void cp_async(u32 shared_address, const void* source) {
  emulator::cp_async(shared_address, source, true);
}

inline void cp_async_or_zero(u32 shared_address, const void* source, bool exists) {
  emulator::cp_async(shared_address, source, exists);
}

using emulator::cp_async_commit;

template <int kGroupsLeftInFlight>
void cp_async_wait() {
  emulator::cp_async_wait(kGroupsLeftInFlight);
}

// ---- Synchronization ----

template <typename T>
T load_fresh(const T* address) {
  asm volatile("" ::: "memory");  // or a loop would read it once
  return *address;
}

inline float load_fresh_cached(const float* address) { return *address; }

template <int kBarrier, int kCount>
void sync_barrier() {
  static_assert(kBarrier < 16 && kCount > 0 && kCount % 32 == 0, "16 barriers, of whole warps");
  emulator::sync_barrier(kBarrier, kCount);
}

template <int kBarrier, int kCount, int kValue>
void sync_barrier_if_equal(u32 value) {
  if (value == kValue) sync_barrier<kBarrier, kCount>();
}

// ---- Programmatic dependent launch (PDL) ----

using emulator::pdl_wait;

inline void pdl_launch_dependents() {}
inline void pdl_relay() { pdl_wait(); }
