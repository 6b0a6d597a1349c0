// parts[route] = hidden[route] * down[expert]^T + bias[expert] in FP32, for a group of sorted
// routes.

#include "product.cuh"
#include "routing.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_down(const int* order, const Group* groups, i64 group_count, const char* matrices,
             const u16* bias, i64 rows, const u16* hidden, float* parts) {
  const u32 first_row = blockIdx.x / u32(group_count) * kRows;

  // `moe_up` lets this kernel start only once the sort has ended, so its results need no wait.
  const Group group = load_group(groups + blockIdx.x % u32(group_count));
  if (group.expert == kNoExpert) return wait_for_predecessor();
  const auto route_of = [&](int token) -> i64 {
    return load_fresh(order + group.start + min(token, group.count - 1));
  };

  const i64 matrix_bytes = i64(ceil_div(rows, kStripRows)) * kStripBytes;
  const Product product(matrices + group.expert * matrix_bytes, rows, first_row, hidden,
                        group.count, route_of);
  product.start();
  product.finish_for(group.count);

  const u32 row = threadIdx.x % kRows;
  if (first_row + row >= rows) return;
  const float shift = bias ? widen(bias[group.expert * rows + first_row + row]) : 0;
#pragma unroll 4
  for (int token = threadIdx.x / kRows; token < group.count; token += kThreads / kRows) {
    parts[route_of(token) * rows + first_row + row] = product.sum(token, row) + shift;
  }
}
