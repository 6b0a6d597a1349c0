// parts[place] = hidden[place] * down[expert]^T + bias[expert], for a group of sorted routes and as
// `moe_sum.cu` takes them. One more CTA than the GEMM needs relays the sort's results to that.

#include "routing.cuh"

constexpr int kThreadsPerToken = kRows / kSpan;

extern "C" __global__ void __launch_bounds__(kThreads, kCtasPerSm)
    moe_down(const Group* groups, i64 group_count, const char* matrices, const u16* bias, i64 rows,
             const __grid_constant__ Input hidden, void* parts, const float* token_scales) {
  if (output_tile_index() == group_count * ceil_div(rows, kRows)) return pdl_relay();
  const OutputTile tile(output_tile_index(), group_count, rows);

  // The kernel before relays the sort's results, so they need no wait.
  const Group group = load_group(groups + tile.token_tile);
  if (group.expert == kNoExpert) return pdl_wait();

  const i64 matrix_bytes = i64(ceil_div(rows, kStripRows)) * kStripBytes;
  const Mainloop mainloop(matrices + group.expert * matrix_bytes, rows, tile.first_row, hidden,
                          group.count, [&](i64 token) { return group.start + token; });
  mainloop.prologue();
  mainloop.run_for(group.count);

  const u32 row = epilogue_thread() % kThreadsPerToken * kSpan, column = tile.first_row + row;
  if (column >= rows) return;
  const auto shifts = load_columns<kSpan>(bias ? bias + group.expert * rows : bias, column, rows);
#pragma unroll 4
  for (int token = epilogue_thread() / kThreadsPerToken; token < group.count;
       token += kEpilogueThreads / kThreadsPerToken) {
    const float scale = load_token_scale(token_scales, group.start + token);
    Floats<kSpan> totals = mainloop.accumulators<kSpan>(token, row);
#pragma unroll
    for (int i = 0; i < kSpan; ++i) totals.at[i] = totals.at[i] * scale + shifts.at[i];
    const i64 at = (i64(group.start + token) * ceil_div(rows, 8) * 8 + column) / kSpan;
    if constexpr (kInt8) {
      Halves<kSpan> rounded;
#pragma unroll
      for (int i = 0; i < kSpan; ++i) rounded.at[i] = narrow<kBfloat16>(totals.at[i]);
      static_cast<Halves<kSpan>*>(parts)[at] = rounded;
    } else {
      static_cast<Floats<kSpan>*>(parts)[at] = totals;
    }
  }
}
