// What GemmKind::kRescale leaves in a half-precision result: 16 bits of a float that has no sign
// and only half of the result's exponents. That gives it two more digits than the result, so it
// adds at most a quarter of the result's last place to the error.
//
// The float is a weight from 0 to 1 or, for logarithms, 1 plus the distance below the maximum.
#pragma once

#include "core/dtype.h"

namespace fused_norm::cuda {

struct UnscaledFormat {
  bool float16;
  bool log;

  // A weight is held times this, which gives it the result's own least exponent.
  FN_KERNEL float scale() const { return float16 && !log ? 0x1p-112F : 1; }
  // The value of the last code. As a distance, it rounds to the result's infinity.
  FN_KERNEL float largest() const { return float16 ? 0x1.fffp15F : 0x1.ff8p127F; }

  // The code is in the upper half.
  FN_KERNEL uint32_t encode(float value) const {
    return __float_as_uint(value * scale()) * (0x10000 / step()) +
           (0x8000 - first() * (0x10000 / step()));
  }
  // The value, times scale().
  FN_KERNEL float decode(uint32_t code) const { return __uint_as_float(code * step() + first()); }

 private:
  // In a float's bits.
  FN_KERNEL uint32_t step() const { return float16 ? 1 << 11 : 1 << 14; }
  FN_KERNEL uint32_t first() const { return log ? __float_as_uint(1) : 0; }
};

}  // namespace fused_norm::cuda
