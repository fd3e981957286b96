// Copies the decode kernel's operands into a ring of stages in shared memory.
//
// A scheduler has only two of a block's warps, so each instruction costs several cycles. Whatever
// does not change from slab to slab is therefore computed once, and before the kernel's wait.
#pragma once

#include "cuda/sm80.cuh"
#include "gemm/decode.h"

namespace fused_norm::cuda {

inline constexpr int kVectorElements = kVectorBytes / 2;

// The exponent of the least power of two that is at least `count`.
FN_KERNEL int log2_ceil(int count) {
  return 32 - __clz(count - 1);
}

// A stage in the sequence of a block's stages.
struct Cursor {
  int task;
  int slab = 0;
  int slot = 0;

  FN_KERNEL void advance(const DecodePlan& plan) {
    slot = (slot + 1) & (kDecodeStages - 1);
    slab += plan.slabs_per_stage;
    if (slab < plan.slabs) return;
    slab = 0;
    task += plan.blocks;
  }
  FN_KERNEL bool exists(const DecodePlan& plan) const { return task < plan.tasks; }
  FN_KERNEL int end(const DecodePlan& plan) const {
    return min(slab + plan.slabs_per_stage, plan.slabs);
  }
  FN_KERNEL int offset(const DecodePlan& plan) const {
    return slot * plan.slabs_per_stage * plan.slab_bytes;
  }
};

// The vectors that a thread copies of a matrix in each slab: one of each of a few rows.
// Neighbouring lanes take neighbouring vectors. What lies beyond k becomes zeros.
template <int kMost>
struct Share {
  FN_KERNEL Share(uint32_t start, int rows, int vectors, int pitch) {
    const int shift = log2_ceil(vectors);
    vector = threadIdx.x & ((1 << shift) - 1);
    row = threadIdx.x >> shift;
    row_step = kDecodeThreads >> shift;
    count = vector < vectors ? (rows - row + row_step - 1) >> log2_ceil(row_step) : 0;
    target = start + row * pitch + vector * kVectorBytes;
    target_step = row_step * pitch;
    ptx::compute_now(count, target, target_step);
  }

  // source(i, slab) gives the thread's i-th vector, and k(i) its k within a slab. With kHint, L2 is
  // asked for it and nothing is copied.
  template <bool kHint, class Source, class Depth>
  FN_KERNEL void copy(const Decode& decode, const Cursor& at, Source source, Depth k) const {
    const DecodePlan& plan = decode.plan;
    if (count <= 0) return;
    uint32_t to = target + at.offset(plan);
    int left = decode.gemm.k - at.slab * plan.slab_depth();
#pragma unroll 1
    for (int slab = at.slab, end = at.end(plan); slab < end; ++slab) {
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        if constexpr (kHint) {
          if (i < count && k(i) < left && vector % 2 == 0) ptx::prefetch_to_l2(source(i, slab));
        } else {
          ptx::copy_vector(to + i * target_step, source(i, slab), k(i) < left, i < count);
        }
      }
      to += plan.slab_bytes;
      left -= plan.slab_depth();
    }
  }

  int vector;
  int row;
  int row_step;
  int count;
  uint32_t target;
  int target_step;
};

// A slab's rows are columns of the result or, for transposed weights, steps of k.
class WeightLoader {
 public:
  FN_KERNEL WeightLoader(const Decode& decode, uint32_t ring)
      : decode_(decode),
        share_(ring,
               decode.gemm.weights_along_n ? decode.plan.slab_depth()
                                           : decode.plan.groups * kGroupColumns,
               decode.gemm.weights_along_n ? decode.plan.groups
                                           : decode.plan.slab_depth() / kVectorElements,
               decode.plan.weight_pitch) {}

  template <bool kHint = false>
  FN_KERNEL void load(const Cursor& at) {
    if (at.slab == 0) begin(at.task);
    const int first = decode_.gemm.weights_along_n ? share_.row : share_.vector * kVectorElements;
    const int step = decode_.gemm.weights_along_n ? share_.row_step : 0;
    share_.copy<kHint>(
        decode_, at, [&](int i, int slab) { return sources_[i] + int64_t{slab} * slab_step_; },
        [&](int i) { return first + i * step; });
  }

 private:
  static constexpr int kMost = 4;

  // Lane g finds where the task's group g lies. Columns beyond a layer's end repeat its last ones.
  FN_KERNEL void begin(int task) {
    const bool transposed = decode_.gemm.weights_along_n;
    const int group = task * decode_.plan.groups + threadIdx.x % kWarpSize;
    const auto [index, first] = decode_.gemm.place<kGroupColumns>(group * kGroupColumns);
    const Linear::Layer& layer = decode_.gemm.layer[index];
    const int column = min(first, layer.n - (transposed ? kGroupColumns : 1));
    const auto start = reinterpret_cast<uintptr_t>(layer.weight.data +
                                                   column * (transposed ? 2 : layer.weight.step));
    const int last_row = transposed ? kMaxDecodeExtent : layer.n - 1 - column;
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      const int row = ptx::pinned(share_.row) + i * ptx::pinned(share_.row_step);
      const int lane = transposed ? ptx::pinned(share_.vector) : row / kGroupColumns;
      const int step = __shfl_sync(kAllLanes, static_cast<int>(layer.weight.step), lane);
      const int own =
          min(transposed ? row : row % kGroupColumns, __shfl_sync(kAllLanes, last_row, lane));
      sources_[i] = reinterpret_cast<const std::byte*>(__shfl_sync(kAllLanes, start, lane)) +
                    int64_t{own} * step +
                    (transposed ? 0 : ptx::pinned(share_.vector) * kVectorBytes);
      slab_step_ = decode_.plan.slab_depth() * (transposed ? step : 2);
    }
  }

  const Decode& decode_;
  Share<kMost> share_;
  const std::byte* sources_[kMost] = {};
  int slab_step_ = 0;
};

// It loads nothing if the prologue has the input.
template <int kRows>
class InputLoader {
 public:
  FN_KERNEL InputLoader(const Decode& decode, uint32_t ring)
      : decode_(decode),
        share_(ring + decode.plan.input_offset, decode.norm.present ? 0 : decode.gemm.m,
               decode.plan.slab_depth() / kVectorElements, decode.plan.input_pitch),
        source_(decode.gemm.input.data + share_.row * decode.gemm.input.step +
                share_.vector * kVectorBytes) {
    ptx::compute_now(source_);
  }

  FN_KERNEL void load(const Cursor& at) const {
    const int64_t row_step = share_.row_step * decode_.gemm.input.step;
    const int slab_step = 2 * decode_.plan.slab_depth();
    share_.template copy<false>(
        decode_, at, [&](int i, int slab) { return source_ + slab * slab_step + i * row_step; },
        [&](int) { return share_.vector * kVectorElements; });
  }

 private:
  const Decode& decode_;
  Share<kRows / kDecodeWarps> share_;
  const std::byte* source_;
};

}  // namespace fused_norm::cuda
