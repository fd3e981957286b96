// e^x for x <= 0, and tanh. ATen's exp takes three times as long, and its exp_u20 loses NaN.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <bit>
#include <numbers>

namespace fused_norm::cpu::CPU_CAPABILITY {

using Floats = at::vec::Vectorized<float>;
using Words [[gnu::vector_size(sizeof(Floats))]] = uint32_t;

// e^x = power (1 + r series), where power is one of two. For x from -86.6 to 0.
struct Reduced {
  Floats power;
  Floats r;
  Floats series;
};

inline Reduced reduce_exponential(const Floats& x) {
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
  return {std::bit_cast<Floats>(std::bit_cast<Words>(biased) << 23), r, series};
}

// Within 3 ulp; results below 2^-125 are zero.
inline Floats exponential(const Floats& x) {
  const auto [power, r, series] = reduce_exponential(x);
  return Floats::blendv(fmadd(series, r, Floats(1)) * power, Floats(0), x < Floats(-86.6F));
}

// From m = e^(-2|x|) - 1, which keeps the precision of a small x.
inline Floats hyperbolic_tangent(const Floats& x) {
  const Floats doubled = x.abs() * Floats(-2);
  const auto [power, r, series] =
      reduce_exponential(Floats::blendv(doubled, Floats(-40), doubled < Floats(-40)));
  const Floats cube = r * r * r;  // for one more term, as m can be much less than 1
  const Floats m =
      fmadd(power, fmadd(cube * cube, Floats(1.0F / 5040), series) * r, power - Floats(1));
  return (m / (Floats(-2) - m)) ^ (x & Floats(-0.0F));
}

inline at::vec::Vectorized<double> exponential(const at::vec::Vectorized<double>& x) {
  return x.exp();
}

inline at::vec::Vectorized<double> hyperbolic_tangent(const at::vec::Vectorized<double>& x) {
  return x.tanh();
}

}  // namespace fused_norm::cpu::CPU_CAPABILITY
