// Integer helpers.
#pragma once

#include "core/portable.h"

namespace fused_norm {

// For a >= 0 and b > 0.
template <class A, class B>
FN_HOST_DEVICE constexpr A ceil_div(A a, B b) {
  return static_cast<A>((a + b - 1) / b);
}

}  // namespace fused_norm
