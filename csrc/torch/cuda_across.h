// Transposes operands that run across memory on CUDA, so that the row kernel sees contiguous rows.
#pragma once

#include <c10/core/Allocator.h>

#include "rows/rows.h"

namespace fused_norm {

// Copies those of the first `streams` operands that run across memory into the outputs, from which
// `rows` then reads them. See can_transpose.
void move_to_outputs(Rows& rows, int streams, int first_output, c10::Device device);

// A temporary with contiguous rows, which stands in for a result whose rows are adjacent.
class TransposedResult {
 public:
  static bool serves(const Rows& rows, int slot);

  // From now on, `rows` has the temporary in `slot`.
  TransposedResult(Rows& rows, int slot, c10::Device device);

  // Copies it to the result.
  void deliver() const;

 private:
  c10::DataPtr memory_;
  Rows columns_;  // the temporary and the result, with rows and columns swapped
};

}  // namespace fused_norm
