// What NVRTC gives a kernel without an include. The C library stays out, as it does there.
#pragma once

#include <type_traits>
#include <utility>

#include "instructions.h"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

namespace emulator {

// `compiler.py` turns each `__shared__` declaration into a reference to one of these.
template <typename T>
T& dynamic_variable() {
  return *reinterpret_cast<T*>(dynamic_shared());
}

template <typename T, int kDeclaration>
T& static_variable(u32 alignment = alignof(T)) {
  static char identity;
  return *reinterpret_cast<T*>(static_shared(&identity, sizeof(T), alignment));
}

// The arguments are the host's memory, which the kernel itself may not touch.
template <typename... Parameters, std::size_t... kIndex>
[[gnu::no_sanitize_address]] void call(void (*kernel)(Parameters...), const Argument* given, std::index_sequence<kIndex...>) {
  if (((given[kIndex].bytes != sizeof(Parameters)) || ...)) {
    fail("an argument has not the size of its parameter");
  }
  kernel(*static_cast<const Parameters*>(given[kIndex].value)...);
}

// Runs one thread of a kernel, whose own type says how to read the arguments.
template <typename... Parameters>
void call(void (*kernel)(Parameters...), const Argument* given, u64 count) {
  if (count != sizeof...(Parameters)) {
    fail("%llu arguments for %zu parameters", count, sizeof...(Parameters));
  }
  call(kernel, given, std::index_sequence_for<Parameters...>{});
}

}  // namespace emulator

// ---- Threads ----

inline void __syncthreads() { emulator::sync_barrier(0, emulator::kWholeCta); }
inline void __syncwarp(u32 mask = ~0u) { emulator::sync_warp(mask); }

template <typename T>
T __shfl_sync(u32 mask, T value, u32 lane, u32 width = 32) {
  lane = threadIdx.x % 32 / width * width + lane % width;
  return __builtin_bit_cast(T, emulator::shuffle(mask, __builtin_bit_cast(u32, value), lane));
}

template <typename T>
T __shfl_xor_sync(u32 mask, T value, u32 flipped) {
  return __shfl_sync(mask, value, threadIdx.x ^ flipped);
}

template <typename T>
T __shfl_up_sync(u32 mask, T value, u32 distance) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 >= distance ? distance : 0));
}

template <typename T>
T __shfl_down_sync(u32 mask, T value, u32 distance) {
  return __shfl_sync(mask, value, threadIdx.x + (threadIdx.x % 32 + distance < 32 ? distance : 0));
}

// ---- Memory ----

inline u64 __cvta_generic_to_shared(const void* p) { return emulator::shared_address(p); }
inline void* __cvta_shared_to_generic(u32 address) { return emulator::shared_pointer(address); }

template <typename T>
T __ldg(const T* address) {
  return *address;
}

template <typename T>
T __ldcg(const T* address) {
  return *address;
}

// A thread runs until it waits, so nothing comes between its load and its store.
template <typename T>
T atomicAdd(T* address, std::common_type_t<T> value) {
  return std::exchange(*address, *address + value);
}

// ---- Integers ----

// As in CUDA, a signed and an unsigned number compare as unsigned, and a NaN loses.
template <typename A, typename B, typename T = std::common_type_t<A, B>>
constexpr T min(A a, B b) {
  return T(a) < T(b) || b != b ? T(a) : T(b);
}

template <typename A, typename B, typename T = std::common_type_t<A, B>>
constexpr T max(A a, B b) {
  return T(a) > T(b) || b != b ? T(a) : T(b);
}

// Only three bits of each selector count: unlike `prmt`, this cannot replicate a sign.
inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
  const u64 bytes = u64(high) << 32 | low;
  u32 picked = 0;
  for (int i = 0; i < 4; ++i) picked |= u32(bytes >> (selectors >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return picked;
}

// ---- Floats ----

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }

// A GPU's arithmetic makes one NaN. A CPU's has another sign, which integer code would see.
inline float canonical_nan(float value) { return value == value ? value : __int_as_float(~0u / 2); }

inline float __fadd_rn(float a, float b) { return canonical_nan(a + b); }
inline float __fmul_rn(float a, float b) { return canonical_nan(a * b); }
inline float __fdiv_rn(float a, float b) { return canonical_nan(a / b); }
inline float __frcp_rn(float a) { return canonical_nan(1 / a); }
inline float __fmaf_rn(float a, float b, float c) { return canonical_nan(__builtin_fmaf(a, b, c)); }

inline int __float2int_rn(float value) {
  return value == value ? min(max(__builtin_rint(value), -0x1p31), 0x1p31 - 1) : 0;
}

inline float fabsf(float value) { return __builtin_fabsf(value); }
inline float fminf(float a, float b) { return min(a, b); }
inline float fmaxf(float a, float b) { return max(a, b); }
extern "C" float erff(float);

// A GPU approximates these.
inline float __fdividef(float a, float b) { return a / b; }
inline float __expf(float value) { return __builtin_expf(value); }
inline float rsqrtf(float value) { return 1 / __builtin_sqrtf(value); }
