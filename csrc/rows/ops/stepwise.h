// Arithmetic that rounds after each step, as a sequence of PyTorch operators does.
#pragma once

#include "core/dtype.h"

namespace fused_norm {

// For Ios that keep such values as tiles. One that can add them packed hides these members.
template <class Io>
struct StepwiseArithmetic {
  template <class Request>
  FN_KERNEL auto stored(const Request& request) const {
    return static_cast<const Io&>(*this).read(request);
  }

  template <class Tile>
  FN_KERNEL Tile add(const Tile& a, const Tile& b, DType dtype) const {
    return static_cast<const Io&>(*this).round(a + b, dtype);
  }

  template <class Tile>
  FN_KERNEL Tile multiply(const Tile& a, const Tile& b, DType dtype) const {
    return static_cast<const Io&>(*this).round(a * b, dtype);
  }

  template <class Tile>
  FN_KERNEL Tile widen(const Tile& tile) const {
    return tile;
  }
};

}  // namespace fused_norm
