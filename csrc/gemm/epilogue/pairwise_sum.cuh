// A thread's sum as a binary tree. Added in sequence beside a dominant term, equal small ones would
// all round the same way.
#pragma once

#include <bit>

#include "core/portable.h"

namespace fused_norm::cuda {

// It takes its terms in order, in an unrolled loop, and then costs no more than a running sum.
template <unsigned kTerms>
class PairwiseSum {
  static constexpr int kLevels = std::bit_width(kTerms);

 public:
  // As a binary counter: the subtrees that this term completes are carried upwards.
  FN_KERNEL void add(int index, float value) {
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      if ((index >> level & 1) == 0) {
        subtrees_[level] = value;
        return;
      }
      value += subtrees_[level];
    }
  }

  FN_KERNEL float total() const {
    constexpr int kLowest = std::countr_zero(kTerms);
    float sum = subtrees_[kLowest];
#pragma unroll
    for (int level = kLowest + 1; level < kLevels; ++level) {
      if ((kTerms >> level & 1) != 0) sum += subtrees_[level];
    }
    return sum;
  }

 private:
  float subtrees_[kLevels];
};

}  // namespace fused_norm::cuda
