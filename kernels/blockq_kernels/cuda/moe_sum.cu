// y[token] = the weighted sum of its routes' parts, in the order of their slots.

#include "routing.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_sum(const int* ids, const int* expert_map, i64 id_count, i64 experts, const float* parts,
            const float* weights, u16* y, i64 columns) {
  const u32 spans = ceil_div(columns, kThreads * kThreadColumns);
  const i64 token = blockIdx.x / spans;
  const int first_column = blockIdx.x % spans * kThreads * kThreadColumns + threadIdx.x;
  const Routing routing{ids, expert_map, id_count, experts};

  // As in `moe_down`, the routing is complete before this kernel can start.
  bool served[kTopK];
#pragma unroll
  for (int slot = 0; slot < kTopK; ++slot) {
    served[slot] = routing.expert_of(token * kTopK + slot) != kNoExpert;
  }
  wait_for_predecessor();

  // Parts that were never written are read too, so that no load waits for a branch.
  float totals[kThreadColumns] = {};
#pragma unroll
  for (int slot = 0; slot < kTopK; ++slot) {
    const i64 route = token * kTopK + slot;
    const float weight = weights ? __ldcg(weights + route) : 1;
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) {
      const int column = min(first_column + i * kThreads, int(columns) - 1);
      const float term = weight * __ldcg(parts + route * columns + column);
      totals[i] += served[slot] ? term : 0;
    }
  }
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) {
    const int column = first_column + i * kThreads;
    if (column < columns) y[token * columns + column] = narrow(totals[i]);
  }
}
