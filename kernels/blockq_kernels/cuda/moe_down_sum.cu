// y[token] = the weighted sum of hidden[route] * down[expert]^T + bias[expert], for a few tokens.
//
// `moe_down` and `moe_sum` in one launch, with no sort: a CTA serves one token, and its split-K
// slices are shared out among that token's experts.

#include "routing.cuh"

static_assert(kTokens == 1 && kSliceWarps == 1, "a warp multiplies one route");

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_down_sum(const int* ids, const int* expert_map, i64 id_count, i64 experts,
                 const char* matrices, const u16* bias, i64 rows, const u16* hidden,
                 const float* weights, u16* y) {
  constexpr int kSplitK = kSlices / kTopK;
  const u32 row_tiles = ceil_div(rows, kRows);
  const i64 token = blockIdx.x / row_tiles, route = token * kTopK + slice() / kSplitK;
  const u32 first_row = blockIdx.x % row_tiles * kRows, row = threadIdx.x % 32;

  // `moe_up` relays the routing, so that needs no wait.
  const int expert = Routing{ids, expert_map, id_count, experts}.expert_of(route);
  const i64 matrix_bytes = i64(ceil_div(rows, kStripRows)) * kStripBytes;
  const bool served = expert != kNoExpert;
  Mainloop<kSplitK> mainloop(matrices + (served ? expert : 0) * matrix_bytes, rows, first_row,
                             hidden, 1, [&](int) { return route; });
  if (!served) mainloop.steps = 0;
  mainloop.prologue();
  const bool in_range = row < kRows && first_row + row < rows;
  const float weight = weights && served ? load_fresh(weights + route) : 1;
  const u16 shift = bias && served && in_range ? bias[expert * rows + first_row + row] : 0;
  mainloop.run();

  // The first slice of each route weighs its result, and the first of all adds those up.
  if (in_range && slice() % kSplitK == 0) {
    slice_accumulator(slice(), 0, row) =
        weight *
        (mainloop.accumulators<1>(0, row, slice() / kSplitK).at[0] + widen<kActivationType>(shift));
  }
  __syncthreads();
  if (in_range && slice() == 0) {
    float total = 0;
#pragma unroll
    for (int slot = 0; slot < kTopK; ++slot) total += slice_accumulator(slot * kSplitK, 0, row);
    y[token * rows + first_row + row] = narrow<kActivationType>(total);
  }
}
