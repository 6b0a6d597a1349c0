// hidden[route] = activation(x[token] * up[expert]^T + bias[expert]).
//
// A block serves one group of sorted routes or, where kTokens is 1, one route straight from the
// ids. Gate and up rows alternate, so the block that computes one has the other too.

#include "activation.cuh"
#include "product.cuh"
#include "routing.cuh"

constexpr int kSpan = kGated ? 2 : 1;  // rows for each output
constexpr int kOutputs = kRows / kSpan;

// Left alone, the largest groups take just too many registers for three blocks to share an SM.
extern "C" __global__ void __launch_bounds__(kThreads, kThreads == 128 ? 3 : 1)
    moe_up(const int* ids, const int* expert_map, i64 id_count, i64 experts, const int* order,
           const Group* groups, i64 group_count, const char* matrices, const u16* bias, i64 rows,
           const u16* x, const float* input_weights, u16* hidden, i64 hidden_stride) {
  const int index = blockIdx.x % u32(group_count);
  const u32 first_row = blockIdx.x / u32(group_count) * kRows;

  wait_for_predecessor();  // which says whose weights to read
  const Routing routing{ids, expert_map, id_count, experts};
  const Group group =
      kTokens == 1 ? Group{routing.expert_of(index), index, 1} : load_group(groups + index);
  if (group.expert == kNoExpert) return;
  const auto route_of = [&](int token) -> i64 {
    return kTokens == 1 ? index : load_fresh(order + group.start + min(token, group.count - 1));
  };

  const i64 matrix_bytes = i64(ceil_div(rows, kStripRows)) * kStripBytes;
  const Product product(matrices + group.expert * matrix_bytes, rows, first_row, x, group.count,
                        [&](int token) -> i64 { return u32(route_of(token)) / kTopK; });
  product.start();
  product.finish_for(group.count);

  const u32 row = threadIdx.x % kOutputs * kSpan;
  if (first_row + row >= rows) return;
  for (int token = threadIdx.x / kOutputs; token < group.count; token += kThreads / kOutputs) {
    const i64 route = route_of(token);
    const float weight = input_weights ? load_fresh(input_weights + route) : 1;
    const auto value = [&](u32 row) {
      const float shift = bias ? widen(bias[group.expert * rows + first_row + row]) : 0;
      return product.sum(token, row) * weight + shift;
    };
    hidden[route * hidden_stride + (first_row + row) / kSpan] =
        narrow(kGated ? activate(value(row), value(row + 1)) : activate(value(row)));
  }
}
