// total = x + residual, and y = total / rms(total) * weight: the step between two GEMMs of a layer.
//
// Unlike a norm that Inductor compiles, this one takes part in PDL: it is ready when the last GEMM
// ends, and lets the next one fetch its weights meanwhile. A CTA serves one token.
// A kZeroCentered weight is stored less 1, as Gemma and Qwen3.5 have it.
// With a kRotatedRun, y leaves as INT8 codes and a scale, for a GEMM in 8 bits.

#include "quantize.cuh"

constexpr int kPasses = ceil_div(kColumns, kThreads * 8);

static_assert(kColumns % 8 == 0, "a thread moves 16 bytes");

extern "C" __global__ void __launch_bounds__(kThreads)
    add_norm(const Halves<8>* x, const Halves<8>* residual, const Halves<8>* weight, Halves<8>* y,
             Halves<8>* total, Words<2>* codes, float* scales) {
  __shared__ float warp_totals[kThreads / 32];
  const i64 first = i64(blockIdx.x) * (kColumns / 8);
  const auto own = [](int pass) { return threadIdx.x + pass * kThreads; };

  Halves<8> weights[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (own(pass) < kColumns / 8) weights[pass] = load_fresh(weight + own(pass));
  }
  pdl_wait();

  float values[kPasses][8], squares = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (own(pass) >= kColumns / 8) continue;
    const Halves<8> a = load_fresh(x + first + own(pass)),
                    b = load_fresh(residual + first + own(pass));
    Halves<8> rounded;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = values[pass][i] =
          widen<kActivationType>(a.at[i]) + widen<kActivationType>(b.at[i]);
      squares += value * value;
      rounded.at[i] = narrow<kActivationType>(value);
    }
    total[first + own(pass)] = rounded;
  }

  const float mean = cta_sum<kThreads>(squares, warp_totals) / kColumns;
  const float factor = rsqrtf(mean + __int_as_float(kEpsilonBits));
  Halves<8> normed[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (own(pass) >= kColumns / 8) continue;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float stored = widen<kActivationType>(weights[pass].at[i]);
      normed[pass].at[i] =
          narrow<kActivationType>(values[pass][i] * factor * (kZeroCentered ? 1 + stored : stored));
    }
    if (!kRotatedRun) y[first + own(pass)] = normed[pass];
  }
  if constexpr (kRotatedRun > 0) QuantizedToken<kPasses>(normed).store(blockIdx.x, codes, scales);
}
