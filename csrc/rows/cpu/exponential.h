// e^x for x <= 0. ATen's exp takes three times as long, and its exp_u20 loses NaN.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <bit>
#include <numbers>

namespace fused_norm::cpu::CPU_CAPABILITY {

using Floats = at::vec::Vectorized<float>;
using Words [[gnu::vector_size(sizeof(Floats))]] = uint32_t;

// Within 3 ulp; results below 2^-125 are zero.
inline Floats exponential(const Floats& x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, and 127 makes that an exponent field.
  const Floats rounder(0x1.8p23F + 127);
  const Floats biased = fmadd(x, Floats(std::numbers::log2e_v<float>), rounder);
  const Floats n = biased - rounder;
  // ln 2 in two parts, of which the first times n is exact.
  constexpr float kHigh = 0x1.62ep-1F;
  constexpr auto kLow = static_cast<float>(std::numbers::ln2 - kHigh);
  const Floats r = fmadd(n, Floats(-kLow), fmadd(n, Floats(-kHigh), x));

  Floats series = fmadd(r, Floats(1.0F / 720), Floats(1.0F / 120));
  series = fmadd(series, r, Floats(1.0F / 24));
  series = fmadd(series, r, Floats(1.0F / 6));
  series = fmadd(series, r, Floats(1.0F / 2));
  series = fmadd(series, r, Floats(1));
  series = fmadd(series, r, Floats(1));
  const auto power = std::bit_cast<Floats>(std::bit_cast<Words>(biased) << 23);
  return Floats::blendv(series * power, Floats(0), x < Floats(-86.6F));
}

inline at::vec::Vectorized<double> exponential(const at::vec::Vectorized<double>& x) {
  return x.exp();
}

}  // namespace fused_norm::cpu::CPU_CAPABILITY
