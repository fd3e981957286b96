// Merges the parts of a softmax that neighbouring lanes hold.
#pragma once

#include "core/online_softmax.h"
#include "rows/cuda/team.cuh"

namespace fused_norm::cuda {

// Both are over each kLanes neighbouring lanes.
template <int kLanes>
FN_KERNEL Totals merge_totals(const Totals& mine, float rate) {
  const float maximum = merge_lanes<Max>(mine.maximum, 1, kLanes);
  return {maximum, merge_lanes<Sum>(mine.sum * mine.step_to(maximum, rate).factor, 1, kLanes)};
}

template <int kLanes>
FN_KERNEL Partial merge_partials(const Partial& mine) {
  const Totals all = merge_totals<kLanes>(mine.totals, kNaturalRate);
  const MaximumStep step = mine.totals.step_to(all.maximum, kNaturalRate);
  return {all, merge_lanes<Sum>(step.weighted(mine.totals.sum, mine.weighted), 1, kLanes),
          merge_lanes<Sum>(mine.target, 1, kLanes)};
}

}  // namespace fused_norm::cuda
