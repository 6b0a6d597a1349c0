// Takes the place of `cuda/ptx/sm90.cuh`, which says what each wrapper is for.
#pragma once

#include "ptx/sm80.cuh"

// ---- FP8 ----

// Codes count steps of 2^-9 up to 16, and then the step doubles with every eight.
inline u32 narrow_to_e4m3(float value) {
  if (value != value) return 0x7f;
  float steps = min(fabsf(value), 448.0f) * 512;
  u32 code = 0;
  for (; steps >= 16; steps /= 2) code += 8;
  return __float_as_uint(value) >> 31 << 7 | (code + __float2int_rn(steps));
}

inline u16 narrow_pair_to_e4m3(float low, float high) {
  return narrow_to_e4m3(low) | narrow_to_e4m3(high) << 8;
}

// ---- Tensor cores ----

inline u64 matrix_descriptor(u32 shared_address) {
  constexpr u64 kSwizzle128 = 1ull << 62, kEightTokens = u64(8 * 128 / 16) << 32;
  return kSwizzle128 | kEightTokens | (shared_address & 0x3ffff) / 16;
}

template <int kType, int kGroups>
void wgmma(float (&acc)[kGroups][4], Words<4> a, u64 b) {
  static_assert(kGroups % 2 == 0 && kGroups <= 32, "16 to 256 tokens, in steps of 16");
  emulator::wgmma(kEmulated<kType>, acc, 8 * kGroups, a.at, b);
}

template <int kType, int kGroups>
void wgmma(int (&acc)[kGroups][4], Words<4> a, u64 b) {
  static_assert(kGroups % 2 == 0 && kGroups <= 32, "16 to 256 tokens, in steps of 16");
  emulator::wgmma(emulator::Type::kS8, acc, 8 * kGroups, a.at, b);
}

using emulator::commit_wgmma;

template <int kGroupsLeftInFlight>
void wait_for_wgmma() {
  emulator::wait_for_wgmma(kGroupsLeftInFlight);
}

using emulator::store_matrices_transposed;

inline void fence_wgmma() {}
inline void fence_shared() {}

// ---- mbarriers ----

using emulator::arrive_after_copies;
using emulator::init_barrier;
using emulator::wait_for_phase;

inline void arrive(u32 barrier) { emulator::arrive(barrier, 0); }
inline void arrive_after_bytes(u32 barrier, u32 bytes) { emulator::arrive(barrier, bytes); }

// PTX does not say which lane, so this is not the one that a kernel might count on.
inline bool is_elected() {
  __syncwarp();
  return threadIdx.x % 32 == 7;
}

// ---- TMA ----

struct alignas(64) TensorMap {
  char opaque[128];
};

inline void prefetch_tensor_map(const TensorMap*) {}

using emulator::tma_load;

// ---- Registers ----

template <int kCount>
void shrink_registers_to() {}

template <int kCount>
void grow_registers_to() {}

[[noreturn]] inline void retire() {
  cp_async_commit();
  cp_async_wait<0>();
  emulator::exit_thread();
}

// ---- Clusters ----

using emulator::sync_cluster;

inline void meet_cluster() { sync_cluster(); }

template <typename T>
T* in_cta(T* local, u32 rank) {
  return static_cast<T*>(const_cast<void*>(emulator::in_cta(local, rank)));
}
