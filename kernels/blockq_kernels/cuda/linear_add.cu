// The GEMM before a residual sum and an RMS norm, for a few tokens, with all of the norm that one
// CTA can do. It writes total = x * weights^T + bias + residual, total * norm_weight, and its own
// rows' sum of squares. `normed_linear.cu` does the rest.

constexpr int kTokenStep = kEpilogueThreads / kRows;
constexpr int kTurns = ceil_div(kTokens, kTokenStep);

static_assert(kSpan == 1 && 32 % kRows == 0, "a token's rows are neighbouring lanes");
static_assert(!kGated && !kRank && !kInt8, "the epilogue is a plain sum");

// There is one tile of tokens, and `rows` is a multiple of kRows.
extern "C" __global__ void __launch_bounds__(kThreads, kCtasPerSm)
    linear_add(const char* matrix, const u16* x, const u16* bias, const u16* residual,
               const u16* norm_weight, u16* total, u16* weighted, float* squares, i64 tokens,
               i64 rows) {
  const u32 own = threadIdx.x % kRows, row = blockIdx.x * kRows + own;
  const auto token_of = [](int turn) -> int { return threadIdx.x / kRows + turn * kTokenStep; };

  const Mainloop mainloop(matrix, rows, blockIdx.x * kRows, x, tokens, [](i64 t) { return t; });
  mainloop.prologue();
  const u16 shift = bias ? load_fresh(bias + row) : 0, gain = load_fresh(norm_weight + row);
  u16 residuals[kTurns] = {};
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int token = token_of(turn);
    if (token < tokens) residuals[turn] = load_fresh(residual + token * rows + row);
  }
  mainloop.run();

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int token = token_of(turn);
    const float acc = mainloop.accumulators<1>(min(token, kTokens - 1), own).at[0];
    const u16 y = narrow<kActivationType>(acc + widen<kActivationType>(shift));
    const float sum = widen<kActivationType>(y) + widen<kActivationType>(residuals[turn]);
    const float tile_squares = lanes_sum<kRows>(sum * sum);
    if (token >= tokens) continue;
    total[token * rows + row] = narrow<kActivationType>(sum);
    weighted[token * rows + row] = narrow<kActivationType>(sum * widen<kActivationType>(gain));
    if (own == 0) squares[token * gridDim.x + blockIdx.x] = tile_squares;
  }
}
