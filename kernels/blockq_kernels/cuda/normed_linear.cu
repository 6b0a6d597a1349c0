// The GEMM after `linear_add.cu`: y = epilogue(weighted * weights^T / rms + bias).
//
// A token's RMS is one number, so it can wait for the epilogue, and the main loop is the plain one.
// The prologue adds up the kParts sums of squares while the first activations are on their way.

constexpr int kOutputs = kRows / kBranches;  // of a token
constexpr int kTokenStep = kEpilogueThreads / kOutputs;
constexpr int kTurns = ceil_div(kTokens, kTokenStep);

static_assert(kSpan == 1 && 32 % kOutputs == 0, "a token's outputs are neighbouring lanes");
static_assert(!kRank && !kInt8, "x is read by the main loop alone");

// There is one tile of tokens.
extern "C" __global__ void __launch_bounds__(kThreads, kCtasPerSm)
    normed_linear(const char* matrix, const u16* weighted, const float* squares, const u16* bias,
                  u16* y, i64 tokens, i64 rows) {
  const u32 width = rows / kBranches, own = threadIdx.x % kOutputs;
  const u32 column = blockIdx.x * kOutputs + own;
  const auto token_of = [](int turn) -> int { return threadIdx.x / kOutputs + turn * kTokenStep; };

  const Mainloop mainloop(matrix, rows, blockIdx.x * kRows, weighted, tokens,
                          [](i64 t) { return t; });
  mainloop.prologue();
  float shifts[kBranches], own_squares[kTurns] = {};
#pragma unroll
  for (int b = 0; b < kBranches; ++b) {
    shifts[b] = load_columns<1>(bias, column + b * width, rows).at[0];
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (token_of(turn) >= tokens) continue;
#pragma unroll
    for (int first = 0; first < kParts; first += kOutputs) {
      if (kParts % kOutputs && first + own >= kParts) break;
      own_squares[turn] += load_fresh_cached(squares + token_of(turn) * kParts + first + own);
    }
  }
  mainloop.run();

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int token = token_of(turn);
    const float mean = lanes_sum<kOutputs>(own_squares[turn]) / kColumns;
    if (token >= tokens || column >= width) continue;
    const float factor = rsqrtf(mean + __int_as_float(kEpsilonBits));
    const auto branch = [&](int b) {
      return mainloop.accumulators<1>(token, own + b * kStripRows).at[0] * factor + shifts[b];
    };
    y[token * width + column] = narrow<kActivationType>(epilogue(branch(0), branch(kBranches - 1)));
  }
}
