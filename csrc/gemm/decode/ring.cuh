// Copies the decode kernel's operands into a ring of stages in shared memory.
#pragma once

#include "cuda/sm80.cuh"
#include "gemm/decode.h"

namespace fused_norm::cuda {

inline constexpr int kVectorElements = kVectorBytes / 2;

// The exponent of the least power of two that is at least `count`.
FN_KERNEL int log2_ceil(int count) {
  return 32 - __clz(count - 1);
}

// A block's threads copy `width` columns of up to kRows rows, of which `valid` columns exist and
// the rest become zeros. source(row) gives a row's first column, or null to leave the row out.
// Eight neighbouring lanes take a cache line. With kHint, L2 is asked for it and nothing is copied.
template <int kRows, bool kHint = false, class Source>
FN_KERNEL void copy_rows(uint32_t target, int pitch, int rows, int width, int valid,
                         Source source) {
  constexpr int kLines = kDecodeThreads / 8;
  const int line = threadIdx.x / 8;
  const int shift = log2_ceil(min(rows, kLines));
  const int first = ((line >> shift) * 8 + threadIdx.x % 8) * kVectorElements;
  const int stride = (kLines >> shift) * 8 * kVectorElements;
#pragma unroll
  for (int i = 0; i < ceil_div(kRows, kLines); ++i) {
    const int row = (line & ((1 << shift) - 1)) + i * kLines;
    const std::byte* start = row < rows ? source(row, i) : nullptr;
    if (start == nullptr) continue;
#pragma unroll 1
    for (int column = first; column < width; column += stride) {
      if constexpr (kHint) {
        if (column < valid) ptx::prefetch_to_l2(start + 2 * column);
      } else {
        ptx::copy_vector(target + row * pitch + 2 * column, start + 2 * column, column < valid);
      }
    }
  }
}

// A place in the sequence of a block's stages.
struct Cursor {
  int task = blockIdx.x;
  int k = 0;
  int slot = 0;

  FN_KERNEL void advance(const Decode& decode) {
    slot = (slot + 1) % kDecodeStages;
    k += decode.plan.depth;
    if (k < decode.gemm.k) return;
    k = 0;
    task += gridDim.x;
  }
  FN_KERNEL bool exists(const Decode& decode) const { return task < decode.plan.tasks; }
  // Of the stage, in whole steps.
  FN_KERNEL int depth(const Decode& decode) const {
    return min(decode.plan.depth, ceil_div(decode.gemm.k - k, kStep) * kStep);
  }
};

class Ring {
 public:
  FN_KERNEL Ring(const Decode& decode, const std::byte* shared)
      : decode_(decode), start_(ptx::shared_address(shared)) {}

  FN_KERNEL uint32_t weights(const Cursor& at) const {
    return start_ + at.slot * decode_.plan.stage_bytes;
  }
  FN_KERNEL uint32_t input(const Cursor& at) const {
    return decode_.plan.input_offset + (decode_.norm.present ? start_ + 2 * at.k : weights(at));
  }

  template <bool kHint = false>
  FN_KERNEL void load_weights(const Cursor& at) {
    if (!at.exists(decode_)) return;
    if (decode_.transposed) return load_transposed<kHint>(at);
    const DecodePlan& plan = decode_.plan;
    copy_rows<kMaxTaskColumns, kHint>(weights(at), plan.weight_pitch, plan.groups * kGroupColumns,
                                      at.depth(decode_), decode_.gemm.k - at.k,
                                      [&](int row, int i) -> const std::byte* {
                                        if (at.k == 0) rows_[i] = weight_row(at.task, row);
                                        return rows_[i] == nullptr ? nullptr : rows_[i] + 2 * at.k;
                                      });
  }

  FN_KERNEL void load_input(const Cursor& at) const {
    if (!at.exists(decode_) || decode_.norm.present) return;
    const Linear& gemm = decode_.gemm;
    copy_rows<kMaxDecodeRows>(
        input(at), decode_.plan.input_pitch, gemm.m, at.depth(decode_), gemm.k - at.k,
        [&](int row, int) { return gemm.input.data + row * gemm.input.step + 2 * at.k; });
  }

 private:
  FN_KERNEL Linear::Place place(int task, int group) const {
    return decode_.gemm.place<kGroupColumns>((task * decode_.plan.groups + group) * kGroupColumns);
  }

  FN_KERNEL const std::byte* weight_row(int task, int row) const {
    const auto [index, first] = place(task, row / kGroupColumns);
    const Linear::Layer& layer = decode_.gemm.layer[index];
    const int column = first + row % kGroupColumns;
    return column < layer.n ? layer.weight.data + column * layer.weight.step : nullptr;
  }

  // A group is one vector of each row. Neighbouring lanes take neighbouring groups.
  template <bool kHint>
  FN_KERNEL void load_transposed(const Cursor& at) const {
    const DecodePlan& plan = decode_.plan;
    const int shift = log2_ceil(plan.groups);
    const int group = threadIdx.x & ((1 << shift) - 1);
    const auto [index, column] = place(at.task, group);
    const Linear::Layer& layer = decode_.gemm.layer[index];
    if (group >= plan.groups || column >= layer.n) return;
#pragma unroll 1
    for (int row = threadIdx.x >> shift; row < at.depth(decode_); row += kDecodeThreads >> shift) {
      const std::byte* source = layer.weight.data + (at.k + row) * layer.weight.step + 2 * column;
      const bool valid = at.k + row < decode_.gemm.k;
      if constexpr (kHint) {
        if (valid) ptx::prefetch_to_l2(source);
      } else {
        ptx::copy_vector(weights(at) + row * plan.weight_pitch + group * kVectorBytes, source,
                         valid);
      }
    }
  }

  const Decode& decode_;
  uint32_t start_;
  const std::byte* rows_[kMaxTaskColumns / (kDecodeThreads / 8)] =
      {};  // this thread's, of the task
};

}  // namespace fused_norm::cuda
