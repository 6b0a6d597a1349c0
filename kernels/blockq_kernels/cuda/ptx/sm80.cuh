// Named wrappers for the PTX of SM80 and later.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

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

__device__ inline Halves<8> as_halves(const Words<4>& words) {
  Halves<8> halves;
#pragma unroll
  for (int i = 0; i < 8; ++i) halves.at[i] = words.at[i / 2] >> i % 2 * 16;
  return halves;
}

__device__ constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }

// Hides where a value came from, so that it is kept in registers and not worked out at each use.
template <typename T>
__device__ inline T* pin(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

__device__ inline float pin(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

__device__ inline int pin(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ inline u32 pin(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// ---- 16-bit floats, singly and as the two halves of a word ----

enum Type { kFloat16, kBfloat16, kSigned8 };  // as `type_constant` of `ops/launch.py` numbers them

template <int kType>
__device__ inline float widen(u16 value) {
  float wide;
  if constexpr (kType == kBfloat16) {
    asm("mov.b32 %0, {0, %1};" : "=f"(wide) : "h"(value));
  } else {
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
  }
  return wide;
}

template <int kType>
__device__ inline float widen_half(u32 pair, int half) {
  if (kType == kBfloat16) return __uint_as_float(half ? pair & 0xffff0000 : pair << 16);
  return widen<kType>(pair >> half * 16);
}

template <int kType>
__device__ inline u16 narrow(float value) {
  u16 rounded;
  if constexpr (kType == kBfloat16) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
  } else {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
  }
  return rounded;
}

template <int kType>
__device__ inline u32 narrow_pair(float low, float high) {
  u32 pair;
  if constexpr (kType == kBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

template <int kType>
__device__ inline u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 sum;
  if constexpr (kType == kBfloat16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  }
  return sum;
}

// SM80 can neither add nor multiply BF16 except through an FMA.
template <int kType>
__device__ inline u32 add_pair(u32 a, u32 b) {
  return fma_pair<kType>(a, kType == kBfloat16 ? 0x3f803f80 : 0x3c003c00, b);  // a * 1 + b
}

template <int kType>
__device__ inline u32 multiply_pair(u32 a, u32 b) {
  return fma_pair<kType>(a, b, 0x80008000);  // a * b + -0
}

// One half of a word in both halves. In this form ptxas folds it into the instruction that uses it.
__device__ inline u32 broadcast_half(u32 pair, int half) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half ? high : low));
  return pair;
}

// (word & mask) ^ bits in one instruction. Left to itself, the compiler spends two.
__device__ inline u32 mask_and_flip(u32 word, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// a * b + c in one instruction. Left to itself, the compiler factors a sum of these into more.
__device__ inline u32 multiply_add(u32 a, u32 b, u32 c) {
  asm("mad.lo.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// The sum over each run of kLanes lanes, in all of them and in a fixed order.
template <int kLanes>
__device__ inline float lanes_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffff, value, distance);
  }
  return value;
}

// The same over a CTA.
template <int kThreads>
__device__ inline float cta_sum(float value, float (&warp_totals)[kThreads / 32]) {
  value = lanes_sum<32>(value);
  if (threadIdx.x % 32 == 0) warp_totals[threadIdx.x / 32] = value;
  __syncthreads();
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kThreads / 32; ++warp) total += warp_totals[warp];
  return total;
}

__device__ inline u32 warp_max(u32 value) { return __reduce_max_sync(0xffffffff, value); }

// The largest over a CTA, in every thread.
template <int kThreads>
__device__ inline u32 cta_max(u32 value, u32 (&warp_peaks)[kThreads / 32]) {
  value = warp_max(value);
  if (threadIdx.x % 32 == 0) warp_peaks[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_max(warp_peaks[threadIdx.x % 32 % (kThreads / 32)]);
}

// ---- Tensor cores ----

// acc[16 x 8] += a[16 x 16] * b[16 x 8]
template <int kType>
__device__ inline void mma(float (&acc)[4], const Words<4>& a, u32 b_low, u32 b_high) {
#define BLOCKQ_MMA(type)                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])          \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b_low), "r"(b_high))
  if constexpr (kType == kBfloat16) {
    BLOCKQ_MMA("bf16");
  } else {
    BLOCKQ_MMA("f16");
  }
#undef BLOCKQ_MMA
}

// acc[16 x 8] += a[16 x 32] * b[32 x 8], in INT8
template <int kType>
__device__ inline void mma(int (&acc)[4], const Words<4>& a, u32 b_low, u32 b_high) {
  static_assert(kType == kSigned8);
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b_low), "r"(b_high));
}

// Four 8 x 8 matrices from shared memory. Lane `l` names row `l % 8` of matrix `l / 8`.
__device__ inline Words<4> load_matrices(u32 shared_address) {
  Words<4> m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
               : "r"(shared_address)
               : "memory");
  return m;
}

// ---- Shared memory ----

template <int kCount>
__device__ inline Words<kCount> load_shared(u32 address) {
  return *static_cast<const Words<kCount>*>(__cvta_shared_to_generic(address));
}

// Start to copy 16 bytes, and have L2 fetch the bytes around them.
__device__ inline void cp_async(u32 shared_address, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;"
               :
               : "r"(shared_address), "l"(source)
               : "memory");
}

// Start to copy 16 bytes, or to write zeros if the source does not exist.
__device__ inline void cp_async_or_zero(u32 shared_address, const void* source, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address), "l"(source), "r"(exists ? 16 : 0)
               : "memory");
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsLeftInFlight>
__device__ inline void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeftInFlight) : "memory");
}

// ---- Synchronization ----

// A load of what an earlier kernel wrote. A plain load may be taken for a constant's, and then be
// moved ahead of `pdl_wait`.
template <typename T>
__device__ inline T load_fresh(const T* address) {
  return *static_cast<const volatile T*>(address);
}

__device__ inline Words<4> load_fresh(const Words<4>* address) {
  Words<4> w;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
               : "l"(address));
  return w;
}

__device__ inline Halves<8> load_fresh(const Halves<8>* address) {
  return as_halves(load_fresh(reinterpret_cast<const Words<4>*>(address)));
}

// As `load_fresh`, for what many CTAs read: it may be served by L1.
__device__ inline float load_fresh_cached(const float* address) {
  float value;
  asm volatile("ld.global.ca.f32 %0, [%1];" : "=f"(value) : "l"(address));
  return value;
}

// The number must be a constant. One in a register makes the CTA claim all 16 barriers, of the 24
// or 64 that an SM has.
template <int kBarrier, int kCount>
__device__ inline void sync_barrier() {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kCount) : "memory");
}

template <int kBarrier, int kCount, int kValue>
__device__ inline void sync_barrier_if_equal(u32 value) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, %1; @p bar.sync %2, %3; }" ::"r"(value),
               "n"(kValue), "n"(kBarrier), "n"(kCount)
               : "memory");
}

// ---- Programmatic dependent launch (PDL), from SM90 ----

// The next kernel may start once every CTA of this one has got here.
__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Before this call a kernel may write nothing, and read only weights and what its predecessor
// relays.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  pdl_launch_dependents();
}

// Lets the next kernel read, ahead of its own wait, all that was written before this one. PTX
// promises that after a release fence that precedes `launch_dependents`. One CTA's is enough, as
// the next kernel waits for every CTA's signal, so a spare CTA takes the slow fence.
__device__ inline void pdl_relay() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; fence.acq_rel.gpu;" ::: "memory");
#endif
  pdl_launch_dependents();
}
