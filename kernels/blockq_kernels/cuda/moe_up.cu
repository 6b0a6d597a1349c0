// hidden[place] = epilogue(x[token] * up[expert]^T + bias[expert]).
//
// A CTA serves one group of sorted routes or, where kTokens is 1, one route straight from the
// ids. Gate and up rows alternate, so the CTA that computes one has the other too.
// With kGathered, a row of x serves kRoutesPerRow routes: all of its token's, unless `reorder.cu`
// made it. Otherwise each route has a row, in sorted order. Any scales of the routes go likewise.
// One more CTA than the GEMM needs relays the routing to the next kernel.

#include "routing.cuh"

constexpr int kOwnRows = kSpan < kBranches ? kBranches : kSpan;
constexpr int kThreadsPerToken = kRows / kOwnRows;

extern "C" __global__ void __launch_bounds__(kThreads, kCtasPerSm)
    moe_up(const int* ids, const int* expert_map, i64 id_count, i64 experts, const int* order,
           const Group* groups, i64 group_count, const char* matrices, const u16* bias, i64 rows,
           const __grid_constant__ Input x, const float* scales, u16* hidden, i64 hidden_stride) {
  if (output_tile_index() == group_count * ceil_div(rows, kRows)) return pdl_relay();
  const OutputTile tile(output_tile_index(), group_count, rows);
  const int index = tile.token_tile;

  pdl_wait();  // which says whose weights to read
  const Routing routing{ids, expert_map, id_count, experts};
  const Group group =
      kTokens == 1 ? Group{routing.expert_of(index), index, 1} : load_group(groups + index);
  if (group.expert == kNoExpert) return;
  const auto route_of = [&](int token) -> i64 {
    if (!kGathered) return group.start + token;
    return kTokens == 1 ? index : load_fresh(order + group.start + min(token, group.count - 1));
  };

  const i64 matrix_bytes = i64(ceil_div(rows, kStripRows)) * kStripBytes;
  const auto row_of = [&](int token) -> i64 {
    return kGathered ? u32(route_of(token)) / kRoutesPerRow : route_of(token);
  };
  const Mainloop mainloop(matrices + group.expert * matrix_bytes, rows, tile.first_row, x,
                          group.count, row_of);
  mainloop.prologue();
  mainloop.run_for(group.count);

  const u32 own = epilogue_thread() % kThreadsPerToken * kOwnRows, row = tile.first_row + own;
  if (row >= rows) return;
  const auto shifts = load_columns<kOwnRows>(bias ? bias + group.expert * rows : bias, row, rows);
#pragma unroll kSpan
  for (int token = epilogue_thread() / kThreadsPerToken; token < group.count;
       token += kEpilogueThreads / kThreadsPerToken) {
    const float scale = kInt8 || scales ? load_fresh_cached(scales + route_of(token)) : 1;
    const Floats<kOwnRows> acc = mainloop.accumulators<kOwnRows>(token, own);
    const auto value = [&](int i) { return acc.at[i] * scale + shifts.at[i]; };
    Halves<kOwnRows / kBranches> outputs;
#pragma unroll
    for (int i = 0; i < kOwnRows; i += kBranches) {
      outputs.at[i / kBranches] =
          narrow<kActivationType>(epilogue(value(i), value(i + kBranches - 1)));
    }
    store_columns(hidden + (group.start + token) * hidden_stride, row / kBranches, rows / kBranches,
                  outputs);
  }
}
