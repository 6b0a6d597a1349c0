// What the machine of `machine/` offers a kernel. Each call acts for the thread that is running.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct Dim3 {
  u32 x, y, z;
};

extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Ends the launch, and has Python raise this message.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

// ---- Threads ----

constexpr int kWholeCta = 0;

struct Argument {
  const void* value;
  u64 bytes;
};

u32 shuffle(u32 mask, u32 value, u32 source_lane);
void sync_warp(u32 mask);
void sync_barrier(int barrier, int threads);
void sync_cluster();
void pdl_wait();
[[noreturn]] void exit_thread();

// ---- Shared memory ----

char* dynamic_shared();
char* static_shared(const void* variable, u32 bytes, u32 alignment);
u32 shared_address(const void* pointer);
char* shared_pointer(u32 address);
const void* in_cta(const void* local, u32 rank);

// ---- Asynchronous copies and mbarriers ----

void cp_async(u32 target, const void* source, bool exists);
void cp_async_commit();
void cp_async_wait(int groups_left_in_flight);
void tma_load(u32 target, const void* tensor_map, int row, int column, u32 barrier);

void init_barrier(u32 barrier, u32 arrivals);
void arrive(u32 barrier, u32 expected_bytes);
void arrive_after_copies(u32 barrier);
void wait_for_phase(u32 barrier, u32 parity);

// ---- Arithmetic ----

enum class Type { kF16, kBf16, kS8 };

float widen(Type type, u16 value);
u16 narrow(Type type, double value);
u16 fused_multiply_add(Type type, u16 a, u16 b, u16 c);

// Accumulators are `int` for kS8, and otherwise `float`.
void load_matrices(u32 (&registers)[4], u32 row_address);
void store_matrices_transposed(u32 column_address, const u32 (&registers)[4]);
void mma(Type type, void* acc, const u32 (&a)[4], u32 b_low, u32 b_high);
void wgmma(Type type, void* acc, int n, const u32 (&a)[4], u64 descriptor);
void commit_wgmma();
void wait_for_wgmma(int groups_left_in_flight);

}  // namespace emulator
