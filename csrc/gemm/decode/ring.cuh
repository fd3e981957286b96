// Copies the decode kernel's operands into a ring of stages in shared memory.
//
// A small layer is a chain of dependent instructions, each of several cycles. Whatever does not
// change from step to step is therefore computed once, and before the kernel's wait.
#pragma once

#include "cuda/sm80.cuh"
#include "gemm/decode.h"

namespace fused_norm::cuda {

inline constexpr int kVectorElements = kVectorBytes / 2;
inline constexpr int kStepVectors = kStep / kVectorElements;

// The exponent of the least power of two that is at least `count`.
FN_KERNEL int log2_ceil(int count) {
  return 32 - __clz(count - 1);
}

// The offset of an array's n-th vector. Eight that are read together then lie in different banks.
FN_KERNEL int swizzled(int vector) {
  return (vector ^ vector / kStepVectors % kStepVectors) * kVectorBytes;
}

FN_KERNEL int first_row_of_block(const Decode& decode) {
  return blockIdx.y * decode.plan.rows;
}

FN_KERNEL int rows_of_block(const Decode& decode) {
  return min(decode.plan.rows, decode.gemm.m - first_row_of_block(decode));
}

// What a warp multiplies.
struct WarpTask {
  explicit FN_KERNEL WarpTask(const DecodePlan& plan) {
    warp = warp_index();
    split = warp & (plan.splits - 1);
    tile = warp >> plan.split_bits;
  }

  int warp;
  int split;
  int tile;  // among the block's
};

// A warp copies its own weights. A step of them is [columns, k] or, if transposed, [k, columns],
// and neighbouring lanes take neighbouring vectors. What lies beyond the layer becomes zeros.
template <int kGroups>
class WeightLoader {
 public:
  FN_KERNEL WeightLoader(const Decode& decode, const WarpTask& task, uint32_t ring)
      : decode_(decode),
        target_(ring + task.warp * kGroups * kGroupBytes + swizzled(lane_index())) {
    const Linear& gemm = decode.gemm;
    const bool transposed = gemm.weights_along_n;
    const auto [index, column] = decode.place(
        (blockIdx.x << decode.plan.column_bits) + task.tile * kGroups * kGroupColumns +
        (transposed ? lane_index() % kGroups * kGroupColumns : lane_index() / kStepVectors));
    const int k = task.split * kStep + (transposed ? lane_index() / kGroups
                                                   : lane_index() % kStepVectors * kVectorElements);
    const AlignedRows weight = gemm.layer[index].weight;
    const int columns = gemm.layer[index].n - column;
    // Rows of memory between a lane's copies.
    const int row_bits = transposed ? log2_ceil(kWarpSize / kGroups) : gemm.gated ? 1 : 2;
    source_ = weight.data + (transposed ? k : column) * weight.step + 2 * (transposed ? column : k);
    copy_step_ = weight.step << row_bits;
    step_ = (transposed ? static_cast<int>(weight.step) : 2) * decode.plan.step_depth;
    left_ = gemm.k - k + (transposed ? (1 << row_bits) - 1 : 0);
    most_ = transposed ? (columns > 0 ? kCopies : 0) : (columns + (1 << row_bits) - 1) >> row_bits;
  }

  // The next step's, into the stage at this offset.
  FN_KERNEL void load(int stage) {
    const int count =
        min(most_, decode_.gemm.weights_along_n ? left_ >> log2_ceil(kWarpSize / kGroups) : left_);
    const std::byte* source = source_;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      // swizzled(i * kWarpSize + lane)
      ptx::copy_vector((target_ ^ i % 2 * kStepBytes / 2) + stage + i * kWarpSize * kVectorBytes,
                       source, i < count);
      source += copy_step_;
    }
    source_ += step_;
    left_ -= decode_.plan.step_depth;
  }

 private:
  static constexpr int kCopies = kGroups * kGroupBytes / kVectorBytes / kWarpSize;

  const Decode& decode_;
  uint32_t target_;
  const std::byte* source_;
  int64_t copy_step_;
  int step_;
  int left_;  // of k
  int most_;  // copies within the layer's columns
};

// The warps that have the same split share the rows.
class InputLoader {
 public:
  FN_KERNEL InputLoader(const Decode& decode, const WarpTask& task, uint32_t ring)
      : decode_(decode) {
    const Linear& gemm = decode.gemm;
    const int row = task.tile * kRowsPerCopy + lane_index() / kStepVectors;
    const int k = task.split * kStep + lane_index() % kStepVectors * kVectorElements;
    target_ = ring + decode.plan.input_offset + task.split * decode.plan.rows * kStepBytes +
              swizzled(row * kStepVectors + lane_index() % kStepVectors);
    source_ = gemm.input.data + (first_row_of_block(decode) + row) * gemm.input.step + 2 * k;
    rows_ = rows_of_block(decode) - row;
    left_ = gemm.k - k;
    ptx::compute_now(target_, source_, rows_, left_);
  }

  // The next step's.
  FN_KERNEL void load(int stage) {
    if (rows_ > 0) ptx::copy_vector(target_ + stage, source_, left_ > 0);
    const int row_step = kRowsPerCopy * decode_.plan.warps >> decode_.plan.split_bits;
    const std::byte* source = source_;
#pragma unroll 1
    for (int row = row_step; row < rows_; row += row_step) {
      source += row_step * decode_.gemm.input.step;
      ptx::copy_vector((target_ ^ (row & 4) * kVectorBytes) + stage + row * kStepBytes, source,
                       left_ > 0);
    }
    source_ += 2 * decode_.plan.step_depth;
    left_ -= decode_.plan.step_depth;
  }

 private:
  static constexpr int kRowsPerCopy = kWarpSize / kStepVectors;

  const Decode& decode_;
  uint32_t target_;
  const std::byte* source_;
  int rows_;  // from the lane's first on
  int left_;  // of k
};

}  // namespace fused_norm::cuda
