// Quantisation to 8 bits, and the scales that fit values to its range.
#pragma once

#include <bit>
#include <cfloat>

#include "core/dtype.h"

namespace fused_norm {

FN_HOST_DEVICE constexpr float quantized_max(DType dtype) {
  if (dtype == DType::kInt8) return 127;
  return dtype == DType::kFloat8E4M3 ? 448 : 57344;
}

// The scale that maps `magnitude` to the largest value. Its inverse is finite, and NaN stays NaN.
FN_KERNEL float scale_for(float magnitude, float inverse_max) {
  const float scale = magnitude * inverse_max;
  return scale < FLT_MIN ? FLT_MIN : scale;
}

// The nearest value of kDType, ties to even and saturating, in the low byte of each word. Floats
// and Words are float and uint32_t, or the compiler's vectors of them. NaN gives NaN, or in int8
// zero.
template <DType kDType, class Words, class Floats>
FN_KERNEL Words encode(Floats x) {
  constexpr float kLargest = quantized_max(kDType);
  // A sum with a large enough number is rounded at kDType's last place.
  if constexpr (kDType == DType::kInt8) {
    x = x == x ? x : Floats{};
    x = x < -128.0F ? Floats{} - 128.0F : x;
    x = x > kLargest ? Floats{} + kLargest : x;
    return std::bit_cast<Words>(x + 0x1.8p23F) & 0xff;
  } else {
    constexpr uint32_t kMantissa = kDType == DType::kFloat8E4M3 ? 3 : 2;
    constexpr uint32_t kLeastExponent = kDType == DType::kFloat8E4M3 ? 127 - 6 : 127 - 14;
    const Words bits = std::bit_cast<Words>(x);
    Floats magnitude = std::bit_cast<Floats>(bits & 0x7fffffff);
    magnitude = magnitude < kLargest ? magnitude : Floats{} + kLargest;
    Words exponent = std::bit_cast<Words>(magnitude) >> 23;
    exponent = exponent < kLeastExponent ? Words{} + kLeastExponent : exponent;
    const Words rounder = (exponent + (23 - kMantissa)) << 23;
    const Words steps = std::bit_cast<Words>(magnitude + std::bit_cast<Floats>(rounder)) - rounder;
    const Words unsigned_bits = steps + ((exponent - kLeastExponent) << kMantissa);
    return (x == x ? unsigned_bits : Words{} + 0x7f) | (bits >> 24 & 0x80);
  }
}

// Calls function.template operator()<dtype>() for a quantised dtype.
template <class Function>
FN_KERNEL void visit_quantized(DType dtype, Function function) {
  if (dtype == DType::kFloat8E4M3) {
    function.template operator()<DType::kFloat8E4M3>();
  } else if (dtype == DType::kInt8) {
    function.template operator()<DType::kInt8>();
  } else {
    function.template operator()<DType::kFloat8E5M2>();
  }
}

}  // namespace fused_norm
