// Named wrappers for the PTX that only `sm_90a` has.
#pragma once

#include "ptx/sm80.cuh"

using u64 = unsigned long long;

// ---- FP8 ----

// What lies beyond the largest finite value becomes that value.
__device__ inline u16 narrow_pair_to_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}

// ---- Tensor cores ----

// The matrix descriptor of tokens that lie 128 bytes apart, in TMA's 128-byte swizzle.
__device__ inline u64 matrix_descriptor(u32 shared_address) {
  constexpr u64 kSwizzle128 = 1ull << 62, kEightTokens = u64(8 * 128 / 16) << 32;
  return kSwizzle128 | kEightTokens | (shared_address & 0x3ffff) / 16;
}

// PTX wants every accumulator spelled out. They are operands 5 and up.
// clang-format off
#define BLOCKQ_ACC_16(F) F(6) F(7) F(8) F(9) F(10) F(11) F(12)
#define BLOCKQ_ACC_32(F) BLOCKQ_ACC_16(F) F(13) F(14) F(15) F(16) F(17) F(18) F(19) F(20)
#define BLOCKQ_ACC_48(F) BLOCKQ_ACC_32(F) F(21) F(22) F(23) F(24) F(25) F(26) F(27) F(28)
#define BLOCKQ_ACC_64(F) BLOCKQ_ACC_48(F) F(29) F(30) F(31) F(32) F(33) F(34) F(35) F(36)
#define BLOCKQ_ACC_80(F) BLOCKQ_ACC_64(F) F(37) F(38) F(39) F(40) F(41) F(42) F(43) F(44)
#define BLOCKQ_ACC_96(F) BLOCKQ_ACC_80(F) F(45) F(46) F(47) F(48) F(49) F(50) F(51) F(52)
#define BLOCKQ_ACC_112(F) BLOCKQ_ACC_96(F) F(53) F(54) F(55) F(56) F(57) F(58) F(59) F(60)
#define BLOCKQ_ACC_128(F) BLOCKQ_ACC_112(F) F(61) F(62) F(63) F(64) F(65) F(66) F(67) F(68)
#define BLOCKQ_ACC_144(F) BLOCKQ_ACC_128(F) F(69) F(70) F(71) F(72) F(73) F(74) F(75) F(76)
#define BLOCKQ_ACC_160(F) BLOCKQ_ACC_144(F) F(77) F(78) F(79) F(80) F(81) F(82) F(83) F(84)
#define BLOCKQ_ACC_176(F) BLOCKQ_ACC_160(F) F(85) F(86) F(87) F(88) F(89) F(90) F(91) F(92)
#define BLOCKQ_ACC_192(F) BLOCKQ_ACC_176(F) F(93) F(94) F(95) F(96) F(97) F(98) F(99) F(100)
#define BLOCKQ_ACC_208(F) BLOCKQ_ACC_192(F) F(101) F(102) F(103) F(104) F(105) F(106) F(107) F(108)
#define BLOCKQ_ACC_224(F) BLOCKQ_ACC_208(F) F(109) F(110) F(111) F(112) F(113) F(114) F(115) F(116)
#define BLOCKQ_ACC_240(F) BLOCKQ_ACC_224(F) F(117) F(118) F(119) F(120) F(121) F(122) F(123) F(124)
#define BLOCKQ_ACC_256(F) BLOCKQ_ACC_240(F) F(125) F(126) F(127) F(128) F(129) F(130) F(131) F(132)
#define BLOCKQ_NAME(n) ", %" #n
#define BLOCKQ_FLOAT(n) , "+f"(acc[(n - 5) / 4][(n - 5) % 4])
#define BLOCKQ_INT(n) , "+r"(acc[(n - 5) / 4][(n - 5) % 4])
#define BLOCKQ_WGMMA(n, types, flags, BIND)                                          \
  if constexpr (8 * kGroups == n)                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {%5"                 \
                 BLOCKQ_ACC_##n(BLOCKQ_NAME) "}, {%0, %1, %2, %3}, %4, " flags ";"   \
                 : "+r"(a.at[0]), "+r"(a.at[1]), "+r"(a.at[2]), "+r"(a.at[3]), "+l"(b) \
                   BIND(5) BLOCKQ_ACC_##n(BIND));
#define BLOCKQ_ANY_WGMMA(...)                                                             \
  static_assert(kGroups % 2 == 0 && kGroups <= 32, "16 to 256 tokens, in steps of 16");   \
  BLOCKQ_WGMMA(16, __VA_ARGS__) BLOCKQ_WGMMA(32, __VA_ARGS__) BLOCKQ_WGMMA(48, __VA_ARGS__)    \
  BLOCKQ_WGMMA(64, __VA_ARGS__) BLOCKQ_WGMMA(80, __VA_ARGS__) BLOCKQ_WGMMA(96, __VA_ARGS__)    \
  BLOCKQ_WGMMA(112, __VA_ARGS__) BLOCKQ_WGMMA(128, __VA_ARGS__) BLOCKQ_WGMMA(144, __VA_ARGS__) \
  BLOCKQ_WGMMA(160, __VA_ARGS__) BLOCKQ_WGMMA(176, __VA_ARGS__) BLOCKQ_WGMMA(192, __VA_ARGS__) \
  BLOCKQ_WGMMA(208, __VA_ARGS__) BLOCKQ_WGMMA(224, __VA_ARGS__) BLOCKQ_WGMMA(240, __VA_ARGS__) \
  BLOCKQ_WGMMA(256, __VA_ARGS__)

// Start acc[64 x 8 kGroups] += a[64 x 16] * b[16 x 8 kGroups], 16 rows a warp of the warpgroup.
template <int kType, int kGroups>
__device__ inline void wgmma(float (&acc)[kGroups][4], Words<4> a, u64 b) {
  if constexpr (kType == kBfloat16) {
    BLOCKQ_ANY_WGMMA("k16.f32.bf16.bf16", "1, 1, 1, 0", BLOCKQ_FLOAT)
  } else {
    BLOCKQ_ANY_WGMMA("k16.f32.f16.f16", "1, 1, 1, 0", BLOCKQ_FLOAT)
  }
}

// The same in INT8, with a[64 x 32].
template <int kType, int kGroups>
__device__ inline void wgmma(int (&acc)[kGroups][4], Words<4> a, u64 b) {
  static_assert(kType == kSigned8);
  BLOCKQ_ANY_WGMMA("k32.s32.s8.s8", "1", BLOCKQ_INT)
}
// clang-format on

// Between writing a register and the `wgmma` that reads it.
__device__ inline void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kGroupsLeftInFlight>
__device__ inline void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeftInFlight) : "memory");
}

// Between writing shared memory and its use by TMA.
__device__ inline void fence_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Four 8 x 8 matrices of 16-bit elements, laid out as accumulators are, to shared memory. Lane `l`
// names the place of column `l % 8` of matrix `l / 8`.
__device__ inline void store_matrices_transposed(u32 shared_address, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

// ---- mbarriers. A phase ends when the given count have arrived. ----

__device__ inline void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrive, and have the phase also wait for TMA to deliver this many bytes.
__device__ inline void arrive_after_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrive once every `cp.async` that this thread has started has landed.
__device__ inline void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Returns once the latest phase of this parity has ended. For a new barrier, that of 1 has.
__device__ inline void wait_for_phase(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred done;"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again;}"
      :
      : "r"(barrier), "r"(parity)
      : "memory");
}

// True in one lane of the warp.
__device__ inline bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// ---- TMA ----

// Describes a matrix and the box that one copy takes from it. `jit.py` has the driver make it.
struct alignas(64) TensorMap {
  char opaque[128];
};

__device__ inline void prefetch_tensor_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Start to copy a box of a matrix. Its bytes count on the barrier as they land.
__device__ inline void tma_load(u32 target, const TensorMap* map, int row, int column,
                                u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %2}], [%4];"
      :
      : "r"(target), "l"(map), "r"(row), "r"(column), "r"(barrier)
      : "memory");
}

// ---- Registers, which one warpgroup can hand over to another ----

template <int kCount>
__device__ inline void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ inline void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// End this thread once its copies have landed.
[[noreturn]] __device__ inline void retire() {
  asm volatile("cp.async.wait_all; exit;" ::: "memory");
  __builtin_unreachable();
}

// ---- Clusters ----

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// As `sync_cluster`, but it does not wait for this thread's writes.
__device__ inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of the cluster's CTA number `rank`.
template <typename T>
__device__ inline T* in_cta(T* local, u32 rank) {
  T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(local), "r"(rank));
  return remote;
}
