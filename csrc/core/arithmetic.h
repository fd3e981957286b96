// Integer helpers.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace fused_norm {

// For a >= 0 and b > 0.
template <class A, class B>
FN_HOST_DEVICE constexpr A ceil_div(A a, B b) {
  return static_cast<A>((a + b - 1) / b);
}

// The size of the pieces, if `count` is cut evenly into the fewest that hold at most `most` each.
constexpr int64_t even_piece(int64_t count, int64_t most) {
  return ceil_div(count, ceil_div(count, most));
}

}  // namespace fused_norm
