// y[token] = the weighted sum of its routes' parts, in the order of their slots.
// Parts are FP32, or BF16 after a product in INT8, in rows that are padded to eight columns.

#include "columns.cuh"
#include "routing.cuh"

constexpr int kThreadColumns = 16 / kPartBytes;

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_sum(const int* places, const Words<4>* parts, const float* weights, u16* y, i64 columns) {
  const u32 spans = ceil_div(columns, kThreads * kThreadColumns);
  const i64 token = blockIdx.x / spans, stride = ceil_div(columns, 8) * 8 / kThreadColumns;
  const u32 chunk = blockIdx.x % spans * kThreads + threadIdx.x;

  // The kernel before relays the sort's results, so they need no wait.
  int place[kTopK];
#pragma unroll
  for (int slot = 0; slot < kTopK; ++slot) place[slot] = load_fresh(places + token * kTopK + slot);
  pdl_wait();
  if (chunk * kThreadColumns >= columns) return;

  // A route with no expert reads the first part, so that no load waits for a branch.
  Words<4> loaded[kTopK];
  float factors[kTopK];
#pragma unroll
  for (int slot = 0; slot < kTopK; ++slot) {
    loaded[slot] = load_fresh(parts + max(place[slot], 0) * stride + chunk);
    factors[slot] = weights ? load_fresh_cached(weights + token * kTopK + slot) : 1;
  }
  Halves<kThreadColumns> outputs;
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) {
    float total = 0;
#pragma unroll
    for (int slot = 0; slot < kTopK; ++slot) {
      const float part = kPartBytes == 4 ? __uint_as_float(loaded[slot].at[i % 4])
                                         : widen<kBfloat16>(as_halves(loaded[slot]).at[i]);
      total += place[slot] != kNoExpert ? factors[slot] * part : 0;
    }
    outputs.at[i] = narrow<kActivationType>(total);
  }
  store_columns(y + token * columns, chunk * kThreadColumns, columns, outputs);
}
