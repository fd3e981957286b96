// What the parts of the row planner share, and the decode planners use too.
#pragma once

#include <algorithm>
#include <bit>

#include "rows/plan/row_plan.h"

namespace fused_norm {

inline constexpr int kSharedBlock = 128;  // threads, where rows share a block
inline constexpr int64_t kNarrow = int64_t{kWarpSize} * kMixedVectorLength;  // columns

inline int64_t power_of_two_above(int64_t n) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(n)));
}

inline int power_of_two_below(int n) {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(n)));
}

// Streaming rows and rows across memory have only the most general kernels.
inline void generalize(RowPlan& plan) {
  plan.access = std::max(plan.access, Access::kMixed);
  plan.vectors = plan.access == Access::kDouble ? 1 : kUsualVectors;
}

}  // namespace fused_norm
