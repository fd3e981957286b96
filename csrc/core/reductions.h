// Reductions over a row. `add` takes in elements and `merge` joins partial results; both serve
// scalars and SIMD vectors. Padding holds `identity`, which leaves a result's bits as they are.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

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

// On CUDA, within 2 ulp and for x from 2^-126 to 2^126.
FN_KERNEL float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

// On CUDA, within 2 ulp, and zero below 2^-126.
FN_KERNEL float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::exp2(x);
#endif
}

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// May pass over a NaN.
struct Max {
  static constexpr float identity = kMinusInfinity;

  template <class T>
  static FN_KERNEL T merge(const T& a, const T& b) {
    if constexpr (std::is_floating_point_v<T>) {
      return maximum(a, b);
    } else {
      return clamp_min(a, b);  // one instruction, where ATen's maximum takes three
    }
  }
  template <class T>
  static FN_KERNEL T add(const T& total, const T& value) {
    return merge(total, value);
  }
};

// The largest absolute value, or NaN if there is one.
struct Magnitude {
  static constexpr float identity = 0;

  template <class T>
  static FN_KERNEL T merge(T a, const T& b) {
    if constexpr (!std::is_floating_point_v<T>) {
      return maximum(a, b);  // ATen's keeps NaN
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    } else if constexpr (std::is_same_v<T, float>) {
      asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
      return a;
#endif
    } else {
      return a > b || a != a ? a : b;
    }
  }
  template <class T>
  static FN_KERNEL T add(const T& total, const T& value) {
    if constexpr (std::is_floating_point_v<T>) {
      return merge(total, std::abs(value));
    } else {
      return merge(total, value.abs());
    }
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
