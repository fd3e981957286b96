// Merges partials across lanes.
#pragma once

#include "core/log_prob.h"
#include "cuda/tile.cuh"

namespace fused_norm::cuda {

// Over each kLanes neighbouring lanes.
template <int kLanes>
FN_KERNEL void merge_partials(Partial& partial) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) {
    const auto theirs = [bit](float value) { return __shfl_xor_sync(kAllLanes, value, bit); };
    partial.merge({theirs(partial.maximum), theirs(partial.sum), theirs(partial.weighted),
                   theirs(partial.target)});
  }
}

}  // namespace fused_norm::cuda
