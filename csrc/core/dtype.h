// Element types, as the kernels see them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/portable.h"

namespace fused_norm {

// kByte is that of masks, and of operands whose address stands for an index. Those after it are
// the dtypes of quantised values.
enum class DType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kByte,
  kFloat8E4M3,
  kFloat8E5M2,
  kInt8
};

constexpr bool is_quantized(DType dtype) {
  return dtype > DType::kByte;
}

FN_HOST_DEVICE constexpr int size_of(DType dtype) {
  if (dtype >= DType::kByte) return 1;
  if (dtype == DType::kFloat64) return 8;
  return dtype == DType::kFloat32 ? 4 : 2;
}

// A constant in both working precisions, so that no float32 kernel converts a double.
struct Constant {
  double wide = 0;
  float narrow = 0;

  Constant() = default;
  explicit Constant(double value) : wide(value), narrow(static_cast<float>(value)) {}

  template <class Real>
  FN_HOST_DEVICE Real as() const {
    if constexpr (std::is_same_v<Real, double>) {
      return wide;
    } else {
      return narrow;
    }
  }
};

}  // namespace fused_norm
