// A warp's part of a decode task: all rows, up to four groups of columns, and one split of k.
#pragma once

#include "gemm/decode/ring.cuh"

namespace fused_norm::cuda {

template <class T, int kRows>
class DecodeAccumulator {
 public:
  explicit FN_KERNEL DecodeAccumulator(const Decode& decode) : decode_(decode) {
    const DecodePlan& plan = decode.plan;
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
    const int shift = log2_ceil(plan.splits);
    const int each = (plan.groups * plan.splits + kDecodeWarps - 1) / kDecodeWarps;
    split_ = warp & (plan.splits - 1);
    first_group_ = (warp >> shift) * each;
    groups_ = min(each, plan.groups - first_group_);
  }

  // Adds a stage, whose operands are at these addresses.
  template <bool kTransposed>
  FN_KERNEL void multiply(uint32_t input, uint32_t weights, int depth) {
    const DecodePlan& plan = decode_.plan;
    const int along_k = kTransposed ? plan.weight_pitch : 2;
    const int along_groups = kTransposed ? kVectorBytes : kGroupColumns * plan.weight_pitch;
    weights += first_group_ * along_groups +
               (kTransposed ? lane() * plan.weight_pitch
                            : lane() % 8 * plan.weight_pitch + lane() / 8 * kVectorBytes);
    // Rows beyond the last repeat it, and their sums are dropped.
    constexpr int kHeight = kRows == 8 ? 8 : 16;
    uint32_t rows[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      rows[i] = input + min(16 * i + lane() % kHeight, decode_.gemm.m - 1) * plan.input_pitch +
                lane() / kHeight * kVectorBytes;
    }
#pragma unroll(kRows > 16 ? 1 : 2)
    for (int k = split_ * kStep; k < depth; k += plan.splits * kStep) {
      uint4 a[kBlocks][2];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const uint4 first = ptx::load_matrices(rows[i] + 2 * k);
        a[i][0] = kRows == 8 ? uint4{first.x, 0, first.y, 0} : first;
        a[i][1] = kRows == 8 ? uint4{first.z, 0, first.w, 0}
                             : ptx::load_matrices(rows[i] + 2 * k + kStep);
      }
      uint4 b[kGroupsPerWarp];
#pragma unroll
      for (int g = 0; g < kGroupsPerWarp; ++g) {
        if (g < groups_)
          b[g] = ptx::load_matrices<kTransposed>(weights + k * along_k + g * along_groups);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int g = 0; g < kGroupsPerWarp; ++g) {
#pragma unroll
          for (int i = 0; i < kBlocks; ++i) {
            if (g >= groups_) continue;
            ptx::mma<T>(values_[i][g], a[i][half], half ? b[g].z : b[g].x, half ? b[g].w : b[g].y);
          }
        }
      }
    }
  }

  // Moves the eight rows from `first` on to `sums`, which is [splits, height, sums_pitch].
  FN_KERNEL void hand_over(int first, float* sums, int height) {
    const int row = lane() / 4;
    sums += (split_ * height + row) * decode_.plan.sums_pitch() + first_group_ * kGroupColumns +
            lane() % 4 * 2;
#pragma unroll
    for (int g = 0; g < kGroupsPerWarp; ++g) {
      float* pair = values_[first / 16][g] + first / 8 % 2 * 2;
      if (g < groups_ && row < height)
        *reinterpret_cast<float2*>(sums + g * kGroupColumns) = {pair[0], pair[1]};
    }
  }

 private:
  static constexpr int kBlocks = ceil_div(kRows, 16);

  static FN_KERNEL int lane() { return threadIdx.x % kWarpSize; }

  const Decode& decode_;
  int split_;
  int first_group_;
  int groups_;
  float values_[kBlocks][kGroupsPerWarp][4] = {};
};

}  // namespace fused_norm::cuda
