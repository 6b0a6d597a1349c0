// Copy each row of x to the sorted places of its kRoutesPerRow routes, so that an expert's rows are
// in one piece for TMA. Their weights, if given, go to the same places of `scales`.
// A CTA serves one row. In INT8, `quantize_tokens.cu` does this on its way.

#include "routing.cuh"

constexpr int kChunks = ceil_div(kColumns, 8);
constexpr int kPasses = ceil_div(kChunks, kThreads);

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_scatter(const Words<4>* x, const int* places, const float* weights, Words<4>* sorted,
                float* scales) {
  const i64 row = blockIdx.x;
  pdl_wait();

  Words<4> chunks[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int chunk = pass * kThreads + threadIdx.x;
    if (chunk < kChunks) chunks[pass] = load_fresh(x + row * kChunks + chunk);
  }
  int targets[kRoutesPerRow];
#pragma unroll
  for (int slot = 0; slot < kRoutesPerRow; ++slot)
    targets[slot] = load_fresh(places + row * kRoutesPerRow + slot);

#pragma unroll
  for (int slot = 0; slot < kRoutesPerRow; ++slot) {
    const i64 place = targets[slot];
    if (place == kNoExpert) continue;
    if (weights && threadIdx.x == 0)
      scales[place] = load_fresh(weights + row * kRoutesPerRow + slot);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int chunk = pass * kThreads + threadIdx.x;
      if (chunk < kChunks) sorted[place * kChunks + chunk] = chunks[pass];
    }
  }
}
