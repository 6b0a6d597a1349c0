// Loads and stores of a few neighbouring columns, in a row that has `width` of them.
// Needs kActivationType.
#pragma once

#include "ptx/sm80.cuh"

template <int kCount>
__device__ inline Floats<kCount> load_columns(const u16* row, u32 column, u32 width) {
  Floats<kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values.at[i] =
        widen<kActivationType>(row && column + i < width ? load_fresh(row + column + i) : 0);
  }
  return values;
}

template <typename T, typename Run>
__device__ inline void store_columns(T* row, u32 column, u32 width, const Run& run) {
  constexpr int kCount = sizeof(Run) / sizeof(T);
  if (width % kCount == 0) {
    *reinterpret_cast<Run*>(row + column) = run;
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (column + i < width) row[column + i] = run.at[i];
    }
  }
}
