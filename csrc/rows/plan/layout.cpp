#include "rows/plan/layout.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"

namespace fused_norm {

RowBatches::RowBatches(std::span<const int64_t> shape, const Operands& operands)
    : operands_(operands), width_(shape.back()) {
  merge_dimensions(shape);
  choose_batches();
}

void RowBatches::merge_dimensions(std::span<const int64_t> shape) {
  for (size_t back = 1; back < shape.size(); ++back) {
    Dimension dim{shape[shape.size() - 1 - back], 1, {}};
    if (dim.size == 1) continue;
    bool continues = rank_ > 0;
    for (int slot = 0; slot < kMaxOperands; ++slot) {
      dim.step[slot] = operands_[slot].step_from_back(back);
      continues =
          continues && dim.step[slot] == dims_[rank_ - 1].step[slot] * dims_[rank_ - 1].size;
    }
    if (continues) {
      dims_[rank_ - 1].size *= dim.size;
    } else {
      dims_[rank_++] = dim;
    }
  }
}

void RowBatches::choose_batches() {
  const std::span dims(dims_.data(), rank_);
  const auto near = [](const Dimension& dim) { return std::ranges::max(dim.step) <= kMaxStep; };
  const auto addressable = static_cast<int>(std::count_if(dims.begin(), dims.end(), near));
  if (rank_ > std::min(addressable, kMaxRank)) {
    // The host loops over the far dimensions and the smallest, which gives the fewest launches.
    std::ranges::stable_sort(dims, [&](const Dimension& a, const Dimension& b) {
      return std::pair(near(a), a.size) > std::pair(near(b), b.size);
    });
  }
  int64_t rows = 1;
  for (int d = 0; d < rank_; ++d) {
    Dimension& dim = dims[d];
    const bool in_launch = d < std::min(addressable, kMaxRank);
    dim.per_batch = in_launch ? std::min(dim.size, kMaxRowsPerLaunch / rows) : 1;
    rows *= dim.per_batch;
    batches_ *= ceil_div(dim.size, dim.per_batch);
  }
}

void RowBatches::describe(int64_t batch, Rows& rows) const {
  rows.width = width_;
  rows.count = 1;
  for (int slot = 0; slot < kMaxOperands; ++slot) {
    const View& view = operands_[slot];
    if (view.data == nullptr) continue;
    rows.features.set(slot);
    rows.operand[slot] = {view.data, {}, view.dtype};
    rows.column_step[slot] = width_ == 1 ? size_of(view.dtype) : view.step_from_back(0);
    rows.end[slot] = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(view.data + view.extent()));
  }
  for (int d = 0; d < rank_; ++d) {
    const Dimension& dim = dims_[d];
    const int64_t positions = ceil_div(dim.size, dim.per_batch);
    const int64_t first = batch % positions * dim.per_batch;
    const int64_t size = std::min(dim.per_batch, dim.size - first);
    batch /= positions;
    rows.count *= static_cast<uint32_t>(size);
    if (d < kMaxRank - 1) rows.extent[d] = Extent::of(size);
    for (int slot = 0; slot < kMaxOperands; ++slot) {
      rows.operand[slot].data += first * dim.step[slot];
      if (size > 1) rows.operand[slot].step[d] = static_cast<uint32_t>(dim.step[slot]);
    }
  }
}

}  // namespace fused_norm
