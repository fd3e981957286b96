// Softmax over a row that arrives in parts: each part keeps its own maximum and its sum relative to
// that, and two parts merge by moving both sums to the larger maximum.
#pragma once

#include <cfloat>
#include <cmath>
#include <numbers>

#include "core/reductions.h"

namespace fused_norm {

// What is subtracted from a row's logits before they are exponentiated. A row of only -inf then
// sums to 0, and a NaN that the maximum passed over still reaches the sum.
template <class Real>
FN_KERNEL Real shift_for(Real maximum) {
  return maximum == kMinusInfinity ? 0 : maximum;
}

// The sum to divide by. A row of only -inf gets `if_empty`: 1 makes it zeros, and NaN makes it NaN.
template <class Real>
FN_KERNEL Real divisor_for(Real sum, float if_empty) {
  return sum != 0 ? sum : if_empty;
}

template <class Real>
FN_KERNEL Real reported_maximum(Real maximum, Real sum) {
  return sum != sum && maximum != -kMinusInfinity ? sum : maximum;
}

template <class Real>
FN_KERNEL Real log_sum_exp(Real maximum, Real sum) {
  return maximum == -kMinusInfinity ? maximum : shift_for(maximum) + std::log(sum);
}

// Logits may be held in any unit. A `rate` is the bits of exponent that one such unit is worth.
inline constexpr float kNaturalRate = std::numbers::log2e_v<float>;

// From weights relative to one maximum to weights relative to a larger one.
struct MaximumStep {
  FN_KERNEL MaximumStep(float from, float to, float rate)
      : bits((from - shift_for(to)) * rate), factor(power_of_two(bits)) {}

  // Given the sums of w and of w log2 w before the step, the second of them after it.
  FN_KERNEL float weighted(float sum, float weighted_sum) const {
    return factor * weighted_sum + factor * std::fmax(bits, -FLT_MAX) * sum;
  }

  float bits;
  float factor;
};

// Of some of a row's logits x, with weights w = exp(x - shift_for(maximum)).
struct alignas(8) Totals {
  float maximum;
  float sum;  // of w

  static FN_KERNEL Totals none() { return {kMinusInfinity, 0}; }

  FN_KERNEL MaximumStep step_to(float larger, float rate) const { return {maximum, larger, rate}; }

  FN_KERNEL Totals merged(const Totals& other, float rate) const {
    const float joint = std::fmax(maximum, other.maximum);
    return {joint,
            sum * step_to(joint, rate).factor + other.sum * other.step_to(joint, rate).factor};
  }
};

// What a token's log-probability and entropy need of some of its logits.
struct alignas(16) Partial {
  Totals totals{kMinusInfinity, 0};
  float weighted = 0;  // the sum of w log2 w
  float target = 0;    // the target's logit, or 0 if it is among the others

  FN_KERNEL Partial merged(const Partial& other) const {
    const Totals joint = totals.merged(other.totals, kNaturalRate);
    const auto moved = [&](const Partial& part) {
      return part.totals.step_to(joint.maximum, kNaturalRate)
          .weighted(part.totals.sum, part.weighted);
    };
    return {joint, moved(*this) + moved(other), target + other.target};
  }
};

}  // namespace fused_norm
