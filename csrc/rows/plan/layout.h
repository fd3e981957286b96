// Turns strided, broadcast operands of any rank into batches of rows that a kernel can address.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "core/view.h"
#include "rows/rows.h"

namespace fused_norm {

using Operands = std::array<View, kMaxOperands>;

class RowBatches {
 public:
  // `shape` is not empty and has no zero; every present operand broadcasts to it.
  RowBatches(std::span<const int64_t> shape, const Operands& operands);

  // One, unless the merged dimensions exceed kMaxRank, kMaxRowsPerLaunch or kMaxStep.
  int64_t size() const { return batches_; }

  void describe(int64_t batch, Rows& rows) const;

 private:
  struct Dimension {
    int64_t size;
    int64_t per_batch;
    std::array<int64_t, kMaxOperands> step;
  };
  // Sizes of one are dropped, and the product of the rest fits in 63 bits.
  static constexpr int kMaxDimensions = 63;

  void merge_dimensions(std::span<const int64_t> shape);
  void choose_batches();

  const Operands& operands_;
  int64_t width_;
  std::array<Dimension, kMaxDimensions> dims_;  // innermost first
  int rank_ = 0;
  int64_t batches_ = 1;
};

}  // namespace fused_norm
