// A warp's part of a decode kernel: its block's rows, one tile of columns, and one split of k.
#pragma once

#include "gemm/decode/ring.cuh"

namespace fused_norm::cuda {

template <class T, int kRows, int kGroups>
class DecodeAccumulator {
 public:
  // Then a step takes no longer than waiting for it would.
  static constexpr bool kIsShort = kRows <= 16;
  static constexpr int kUnroll = kGroups == kMaxGroups ? 1 : 2;

  FN_KERNEL DecodeAccumulator(const Decode& decode, const WarpTask& task, uint32_t ring)
      : decode_(decode) {
    const int lane = lane_index();
    weights_ =
        ring + task.warp * kGroups * kGroupBytes +
        swizzled(decode.gemm.weights_along_n ? lane * kGroups : lane % 8 * kStepVectors + lane / 8);
    // Rows beyond the last repeat it, and their sums are dropped.
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int row = min(kHeight * i + lane % kHeight, rows_of_block(decode) - 1);
      rows_[i] = ring + decode.plan.input_offset + task.split * decode.plan.rows * kStepBytes +
                 swizzled(row * kStepVectors + lane / kHeight);
      ptx::compute_now(rows_[i]);
    }
    sums_ = (task.split * decode.plan.rows + lane / 4) * decode.plan.sums_pitch() +
            task.tile * kGroups * kGroupColumns + lane % 4 * 2;
    ptx::compute_now(weights_, sums_);
  }

  // One step, whose weights and input are at these offsets.
  template <bool kTransposed>
  FN_KERNEL void multiply(int weights, int input) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4 b[kGroups];
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        // Of the offset that this adds to the vector's index, the swizzle makes an exclusive or.
        const int offset = swizzled(kTransposed ? half * kWarpSize * kGroups + g
                                                : g * kGroupColumns * kStepVectors + half * 4);
        b[g] = ptx::load_matrices<kTransposed>((weights_ ^ offset % kStepBytes) + weights +
                                               offset / kStepBytes * kStepBytes);
      }
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const auto load = [&](int vector) {
          return ptx::load_matrices((rows_[i] ^ vector * kVectorBytes) + input);
        };
        const uint4 first = load(4 * half);
        const uint4 low = kRows == 8 ? uint4{first.x, 0, first.y, 0} : first;
        const uint4 high = kRows == 8 ? uint4{first.z, 0, first.w, 0} : load(4 * half + 2);
#pragma unroll
        for (int g = 0; g < kGroups; ++g) ptx::mma<T>(values_[i][g], low, b[g].x, b[g].y);
#pragma unroll
        for (int g = 0; g < kGroups; ++g) ptx::mma<T>(values_[i][g], high, b[g].z, b[g].w);
      }
    }
  }

  FN_KERNEL void hand_over(float* sums) const {
#pragma unroll
    for (int eight = 0; eight < kRows / 8; ++eight) {
      if (8 * eight + lane_index() / 4 >= decode_.plan.rows) break;
      float* row = sums + sums_ + 8 * eight * decode_.plan.sums_pitch();
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        const float* pair = values_[eight / 2][g] + eight % 2 * 2;
        *reinterpret_cast<float2*>(row + g * kGroupColumns) = {pair[0], pair[1]};
      }
    }
  }

 private:
  static constexpr int kHeight = kRows == 8 ? 8 : 16;
  static constexpr int kBlocks = kRows / kHeight;

  const Decode& decode_;
  uint32_t weights_;
  uint32_t rows_[kBlocks];
  int sums_;
  float values_[kBlocks][kGroups][4] = {};
};

}  // namespace fused_norm::cuda
