// A warp's part of a decode task: all rows, up to four groups of columns, and one split of k.
#pragma once

#include "gemm/decode/ring.cuh"

namespace fused_norm::cuda {

template <class T, int kRows>
class DecodeAccumulator {
 public:
  FN_KERNEL DecodeAccumulator(const Decode& decode, uint32_t ring) : decode_(decode) {
    const DecodePlan& plan = decode.plan;
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
    const int split = warp & (plan.splits - 1);
    const int each = (plan.groups * plan.splits + kDecodeWarps - 1) / kDecodeWarps;
    const int first_group = (warp >> log2_ceil(plan.splits)) * each;
    groups_ = min(each, plan.groups - first_group);
    const int k = split * kStep;
    group_step_ = decode.gemm.weights_along_n ? kVectorBytes : kGroupColumns * plan.weight_pitch;
    weights_ = ring + first_group * group_step_ +
               (decode.gemm.weights_along_n
                    ? (k + lane()) * plan.weight_pitch
                    : lane() % 8 * plan.weight_pitch + 2 * k + lane() / 8 * kVectorBytes);
    // Rows beyond the last repeat it, and their sums are dropped.
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int row = min(kSumRows * i + lane() % kHeight, decode.gemm.m - 1);
      rows_[i] = ring + plan.input_offset + row * plan.input_pitch + 2 * k +
                 lane() / kHeight * kVectorBytes;
      ptx::compute_now(rows_[i]);
    }
    sums_ = (split * min(decode.gemm.m, kSumRows) + lane() / 4) * plan.sums_pitch() +
            first_group * kGroupColumns + lane() % 4 * 2;
    ptx::compute_now(groups_, weights_, sums_);
  }

  FN_KERNEL void clear() {
#pragma unroll
    for (int i = 0; i < kBlocks * kGroupsPerWarp * 4; ++i) values_[i / 16][i / 4 % 4][i % 4] = 0;
  }

  FN_KERNEL void multiply(const Cursor& at) {
    if (groups_ <= 0) return;
    if (decode_.gemm.weights_along_n) return multiply<kGroupsPerWarp, true>(at);
    if (groups_ > 2) return multiply<kGroupsPerWarp, false>(at);
    groups_ == 2 ? multiply<2, false>(at) : multiply<1, false>(at);
  }

  // Moves a block of kSumRows rows to `sums`, which is [splits, rows, sums_pitch].
  FN_KERNEL void hand_over(int block, float* sums) const {
#pragma unroll
    for (int half = 0; half < kHeight / 8; ++half) {
      float* row = sums + sums_ + 8 * half * decode_.plan.sums_pitch();
#pragma unroll
      for (int g = 0; g < kGroupsPerWarp; ++g) {
        const float* pair = values_[block][g] + 2 * half;
        if (g < groups_ && 8 * half + lane() / 4 < decode_.gemm.m)
          *reinterpret_cast<float2*>(row + g * kGroupColumns) = {pair[0], pair[1]};
      }
    }
  }

  static constexpr int kBlocks = ceil_div(kRows, kSumRows);

 private:
  static constexpr int kHeight = kRows == 8 ? 8 : 16;

  static FN_KERNEL int lane() { return threadIdx.x % kWarpSize; }

  // Groups beyond the warp's last repeat it.
  template <int kGroups, bool kTransposed>
  FN_KERNEL void multiply(const Cursor& at) {
    const DecodePlan& plan = decode_.plan;
    const int input_step = decode_.norm.present ? 2 * plan.slab_depth() : plan.slab_bytes;
    uint32_t input = decode_.norm.present ? at.slab * input_step : at.offset(plan);
    uint32_t weights = weights_ + at.offset(plan);
#pragma unroll(kGroups* kBlocks > 2 ? 1 : 2)
    for (int slab = at.slab, end = at.end(plan); slab < end; ++slab) {
      uint4 a[kBlocks][2];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const uint4 first = ptx::load_matrices(rows_[i] + input);
        a[i][0] = kRows == 8 ? uint4{first.x, 0, first.y, 0} : first;
        a[i][1] = kRows == 8 ? uint4{first.z, 0, first.w, 0}
                             : ptx::load_matrices(rows_[i] + input + kStep);
      }
      uint4 b[kGroups];
#pragma unroll
      for (int g = 0; g < kGroups; ++g)
        b[g] = ptx::load_matrices<kTransposed>(weights + min(g, groups_ - 1) * group_step_);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int g = 0; g < kGroups; ++g) {
#pragma unroll
          for (int i = 0; i < kBlocks; ++i)
            ptx::mma<T>(values_[i][g], a[i][half], half ? b[g].z : b[g].x, half ? b[g].w : b[g].y);
        }
      }
      input += input_step;
      weights += plan.slab_bytes;
    }
  }

  const Decode& decode_;
  int groups_;
  int group_step_;
  uint32_t weights_;
  uint32_t rows_[kBlocks];
  int sums_;
  float values_[kBlocks][kGroupsPerWarp][4];
};

}  // namespace fused_norm::cuda
