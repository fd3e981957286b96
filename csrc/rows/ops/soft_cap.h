// The soft cap of logits, c tanh(z / c), as in Gemma 2.
#pragma once

#include "core/dtype.h"

namespace fused_norm {

struct SoftCap {
  // Between these, z / c keeps its precision in float32 wherever z matters.
  static constexpr double kLeast = 1e-18;
  static constexpr double kMost = 1e18;

  SoftCap() = default;
  // The result is also multiplied by `factor`.
  explicit SoftCap(double cap, double factor = 1) : inverse(1 / cap), bound(cap * factor) {}

  // `Math` is an Io or a Row.
  template <class Math, class Tile>
  FN_KERNEL Tile apply(const Tile& logits) const {
    using Real = typename Math::Real;
    return Math::tanh(logits * Tile(inverse.as<Real>())) * Tile(bound.as<Real>());
  }

  Constant inverse;
  Constant bound;
};

}  // namespace fused_norm
