// Reductions over a row. `add` takes in elements and `merge` joins partial results; both serve
// scalars and SIMD vectors. Padding holds `identity`, which leaves a result's bits as they are.
#pragma once

#include <cmath>
#include <limits>

#include "core/portable.h"

namespace fused_norm {

// Builds disable contraction, so this is the only fused multiply-add and every kernel variant
// rounds at the same points. Vector types bring their own overload.
FN_KERNEL float fmadd(float a, float b, float c) {
  return std::fma(a, b, c);
}
FN_KERNEL double fmadd(double a, double b, double c) {
  return std::fma(a, b, c);
}

FN_KERNEL float maximum(float a, float b) {
  return std::fmax(a, b);
}
FN_KERNEL double maximum(double a, double b) {
  return std::fmax(a, b);
}

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// May pass over a NaN.
struct Max {
  static constexpr float identity = kMinusInfinity;

  template <class T>
  static FN_KERNEL T merge(const T& a, const T& b) {
    return maximum(a, b);
  }
  template <class T>
  static FN_KERNEL T add(const T& total, const T& value) {
    return merge(total, value);
  }
};

struct Sum {
  static constexpr float identity = 0;

  template <class T>
  static FN_KERNEL T add(const T& total, const T& value) {
    return total + value;
  }
  template <class T>
  static FN_KERNEL T merge(const T& a, const T& b) {
    return a + b;
  }
};

struct SumOfSquares : Sum {
  template <class T>
  static FN_KERNEL T add(const T& total, const T& value) {
    return fmadd(value, value, total);
  }
};

}  // namespace fused_norm
