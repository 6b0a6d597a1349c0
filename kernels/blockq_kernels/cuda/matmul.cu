// y = x * weights^T + bias, from one token to a few hundred.

#include "product.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul(const char* matrix, const u16* x, const u16* bias, u16* y, i64 all_tokens, i64 rows) {
  // Blocks that read the same weights are neighbours, so that L2 serves all but the first.
  const u32 token_blocks = ceil_div(all_tokens, kTokens);
  const int first_token = blockIdx.x % token_blocks * kTokens;
  const int first_row = blockIdx.x / token_blocks * kRows;
  const int tokens = min(kTokens, int(all_tokens) - first_token);
  const int row = threadIdx.x % kRows;

  const Product product(matrix, rows, first_row, x, tokens,
                        [&](i64 token) { return first_token + token; });
  product.start();
  const u16 row_bias = bias && first_row + row < rows ? load_fresh(bias + first_row + row) : 0;
  product.finish();

  if (first_row + row >= rows) return;
#pragma unroll 2
  for (int token = threadIdx.x / kRows; token < tokens; token += kThreads / kRows) {
    const float total = product.sum(token, row) + widen(row_bias);
    y[(first_token + token) * rows + first_row + row] = narrow(total);
  }
}
