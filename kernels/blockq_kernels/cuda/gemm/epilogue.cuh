// What becomes of a GEMM's FP32 accumulators: the `Epilogue` of `epilogue.py`.
// Needs kFunction, kGated and three floats as bits.
#pragma once

#include "columns.cuh"

enum Function { kIdentity, kSilu, kLimitedSilu, kGelu, kGeluTanh, kSquaredRelu };  // `FUNCTIONS`

constexpr int kBranches = kGated ? 2 : 1;  // rows of the matrix for each output

// Comparisons rather than fminf and fmaxf, which would turn a NaN into a number.
__device__ inline float at_most(float value, float limit) { return value > limit ? limit : value; }
__device__ inline float at_least(float value, float limit) { return value < limit ? limit : value; }

__device__ inline float times_sigmoid(float value, float of) {
  return __fdividef(value, 1 + __expf(-of));
}

__device__ inline float activate(float x) {
  const float limit = __int_as_float(kLimitBits), alpha = __int_as_float(kAlphaBits);
  if (kFunction == kLimitedSilu) return at_most(times_sigmoid(x, alpha * x), limit);
  x = at_most(x, limit);
  if (kFunction == kIdentity) return x;
  if (kFunction == kSilu) return times_sigmoid(x, alpha * x);
  if (kFunction == kGelu) return 0.5f * x * (1 + erff(x * 0.70710678f));
  if (kFunction == kGeluTanh) return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
  return at_least(x, 0) * at_least(x, 0);
}

// One output. Unless kGated, `up` is ignored.
__device__ inline float epilogue(float gate, float up) {
  const float limit = __int_as_float(kLimitBits), beta = __int_as_float(kBetaBits);
  const float activated = activate(gate), clamped = at_least(at_most(up, limit), -limit);
  // The compiler would keep an addition of 0, which changes the sign of -0.
  return kGated ? activated * (kBetaBits ? clamped + beta : clamped) : activated;
}
