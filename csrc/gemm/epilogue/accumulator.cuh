// A thread's part of a tile of a GEMM's result, as WGMMA leaves it in registers.
#pragma once

#include "gemm/plan/gemm_plan.h"
#include "rows/cuda/team.cuh"

namespace fused_norm::cuda {

// Registers have no run-time index. This branches to call use(index) with a constant below kCount.
template <int kCount, int kFirst = 0, class Use>
FN_KERNEL void with_constant(int index, Use use) {
  if constexpr (kCount == 1) {
    use(kFirst);
  } else if (index < kFirst + kCount / 2) {
    with_constant<kCount / 2, kFirst>(index, use);
  } else {
    with_constant<kCount - kCount / 2, kFirst + kCount / 2>(index, use);
  }
}

// A warp has 16 rows of the tile. Each of its threads holds two of them, 8 apart, and of every 8
// columns the pair that its place among four neighbouring lanes gives it.
template <int kTile>
struct Accumulator {
  static constexpr int kPerBox = kBox / 2;  // of a thread's elements
  float values[kTile / 2];
  int first_row;  // the warp's

  FN_KERNEL Accumulator() {
    each([](float& x, int) { x = 0; });
  }

  static FN_KERNEL int lane() { return threadIdx.x % kWarpSize; }
  FN_KERNEL int row(int half) const { return first_row + lane() / 4 + 8 * half; }
  static FN_KERNEL constexpr int half(int element) { return element / 2 % 2; }
  static FN_KERNEL constexpr int place_in_row(int element) { return element / 4 * 2 + element % 2; }
  // Within the tile, and counted from this thread's first column.
  static FN_KERNEL constexpr int column(int element) { return element / 4 * 8 + element % 2; }
  static FN_KERNEL int first_column(int tile_first) { return tile_first + lane() % 4 * 2; }

  // Over the four lanes that share a row.
  template <class Reduction>
  static FN_KERNEL float across_lanes(float value) {
    return merge_lanes<Reduction>(value, 1, 4);
  }

  template <class Function>
  FN_KERNEL void each(Function function) {
#pragma unroll
    for (int e = 0; e < kTile / 2; ++e) function(values[e], e);
  }
};

}  // namespace fused_norm::cuda
