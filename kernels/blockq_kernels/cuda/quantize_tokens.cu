// x as INT8 codes and a scale for each token, for a GEMM whose producer did not make them.
// A CTA serves one token, or with each warp a short one: CTAs start at about one a nanosecond.
// One more CTA, if it is launched, relays the experts' routing.
//
// With kRoutesPerRow, a token goes to each of its routes' `places`, so that an expert's are in one
// piece for TMA. A route's weight, if it is given, joins the scale.

#include "quantize.cuh"
#include "routing.cuh"

constexpr int kChunks = ceil_div(kColumns, 8);
constexpr int kPasses = ceil_div(kChunks, kThreads / kCtaTokens);
using Token = QuantizedToken<kPasses, kThreads / kCtaTokens>;

extern "C" __global__ void __launch_bounds__(kThreads)
    quantize_tokens(const Halves<8>* x, Words<2>* codes, float* scales, i64 tokens,
                    const int* places, const float* weights) {
  if (blockIdx.x * kCtaTokens >= tokens) return pdl_relay();
  const i64 token = blockIdx.x * kCtaTokens + threadIdx.x / (kThreads / kCtaTokens);
  pdl_wait();
  if (token >= tokens) return;

  Halves<8> chunks[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int chunk = Token::own_chunk(pass);
    if (chunk < kChunks) chunks[pass] = load_fresh(x + token * kChunks + chunk);
  }
  int targets[kRoutesPerRow ? kRoutesPerRow : 1];
#pragma unroll
  for (int slot = 0; slot < kRoutesPerRow; ++slot)
    targets[slot] = load_fresh(places + token * kRoutesPerRow + slot);

  const Token quantized(chunks);
  if (!kRoutesPerRow) quantized.store(token, codes, scales);
#pragma unroll
  for (int slot = 0; slot < kRoutesPerRow; ++slot) {
    const float weight = weights ? load_fresh(weights + token * kRoutesPerRow + slot) : 1;
    if (targets[slot] != kNoExpert) quantized.store(targets[slot], codes, scales, weight);
  }
}
