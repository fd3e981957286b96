// The tile scheduler of every GEMM kernel: it numbers the tasks, and a block takes every
// gridDim.x-th. Blocks are persistent wherever the launch has fewer of them than tasks.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "gemm/plan/gemm_plan.h"

namespace fused_norm {

// A block's rows of one matrix of the batch, times one slice of its columns.
struct Task {
  uint32_t matrix;
  int first_row;
  int slice;
  int first_column;
  int end_column;
};

// Tasks are numbered by row block within a band, then by slice, then by band, then by matrix. The
// blocks that run together so share a few rows of `a` and a few columns of `b`, which stay in L2.
class TileScheduler {
 public:
  TileScheduler() = default;
  TileScheduler(const GemmPlan& plan, uint32_t matrices, int m, int n)
      : tasks_(matrices * plan.row_blocks(m) * plan.slices),
        per_matrix_(Extent::of(plan.row_blocks(m) * plan.slices)),
        per_band_(Extent::of(plan.band * plan.slices)),
        full_bands_(plan.row_blocks(m) / plan.band),
        band_(Extent::of(plan.band)),
        last_band_(Extent::of(std::max(plan.row_blocks(m) % plan.band, 1))),
        rows_(plan.rows()),
        columns_(plan.tiles_per_slice * plan.tile),
        n_(n) {
    // Under causal masking the last rows take longest, so they start first.
    if (plan.kind == GemmKind::kRecompute) {
      first_row_ = (plan.row_blocks(m) - 1) * rows_;
      rows_ = -rows_;
    }
  }

  FN_HOST_DEVICE uint32_t tasks() const { return tasks_; }
  FN_HOST_DEVICE int columns() const { return columns_; }  // of a whole slice

  FN_HOST_DEVICE Task task(uint32_t index) const {
    const uint32_t matrix = per_matrix_.divide(index);
    index -= matrix * per_matrix_.size;
    const uint32_t band = per_band_.divide(index);
    index -= band * per_band_.size;
    const Extent height = band < full_bands_ ? band_ : last_band_;
    const uint32_t slice = height.divide(index);
    const auto row_block = static_cast<int>(band * band_.size + index - slice * height.size);
    const int first = static_cast<int>(slice) * columns_;
    return {matrix, first_row_ + row_block * rows_, static_cast<int>(slice), first,
            n_ - first < columns_ ? n_ : first + columns_};
  }

 private:
  uint32_t tasks_ = 0;
  Extent per_matrix_;
  Extent per_band_;
  uint32_t full_bands_ = 0;
  Extent band_;
  Extent last_band_;
  int first_row_ = 0;
  int rows_ = 0;  // from one row block to the next
  int columns_ = 0;
  int n_ = 0;
};

}  // namespace fused_norm
