// The largest logits of each row, over slices of the vocabulary that come in order.
#pragma once

#include <ATen/core/Tensor.h>

namespace fused_norm {

// Sorted from the largest. NaN ranks above every number, and ties go to the lowest index.
struct BestLogits {
  // Takes in a slice, as a TakeLogits does.
  void take(const at::Tensor& logits, int64_t first_column);

  int64_t k;
  at::Tensor values;  // [rows, k], or fewer while there have been no more
  at::Tensor indices;
};

}  // namespace fused_norm
