// A row's mean and variance, accurate for every finite row.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "core/reductions.h"

namespace fused_norm {

// The moments of x * scale - pivot, which is what the row holds once `measure` returns. Ordinary
// rows keep scale 1 and pivot 0.
template <class Real>
struct Moments {
  Real mean = 0;    // zero for RMSNorm
  Real spread = 0;  // variance + eps
  Real scale = 1;
  Real pivot = 0;

  FN_KERNEL Real inverse_deviation() const {
#ifdef __CUDACC__
    return rsqrt(spread);
#else
    return 1 / std::sqrt(spread);
#endif
  }

  FN_KERNEL Real original_mean() const { return (mean + pivot) / scale; }
  FN_KERNEL Real original_inverse_deviation() const { return inverse_deviation() * scale; }
};

template <class Real>
struct SafeRange {
  static constexpr bool kWide = std::is_same_v<Real, double>;
  static constexpr Real kLargest = std::numeric_limits<Real>::max();
  // Below this, squares that flushed to zero may have mattered.
  static constexpr Real kLeastVariance = kWide ? 0x1p-900 : 0x1p-100;
  // Powers of two that bring the squares of any such row back into range.
  static constexpr Real kUp = kWide ? 0x1p600 : 0x1p90;
  static constexpr Real kDown = 1 / kUp;
  // Around a larger mean, a variance below kLeastVariance can only be that of a constant row.
  static constexpr Real kLargestMeanToScaleUp = kWide ? 0x1p-300 : 0x1p-20;
  // Beyond four deviations from zero, the rounding of the mean shows in the result.
  static constexpr Real kMaxMeanSquaredPerVariance = 16;
};

// Two passes, the second centred on the first's mean. Rows whose squares leave the exponent
// range, or whose mean dwarfs their spread, are rescaled or shifted and measured again.
template <class Row, class Real = typename Row::Real>
FN_KERNEL Moments<Real> measure(Row& row, bool centered, Real inverse_width, Real eps) {
  using Tile = typename Row::Tile;
  using Range = SafeRange<Real>;
  Moments<Real> m;
  Real scaled_eps = eps;
  while (true) {
    if (centered) m.mean = row.reduce(Sum{}, [](const Tile& x) { return x; }) * inverse_width;
    const Real mean = m.mean;
    // mean - x here and x - mean in the caller: one shared subtraction would keep a second copy
    // of the row in registers.
    const auto deviation = [=](const Tile& x) { return centered ? Tile(mean) - x : x; };
    const Real variance = row.reduce(SumOfSquares{}, deviation) * inverse_width;
    m.spread = variance + scaled_eps;

    const bool large = !(m.spread <= Range::kLargest);
    const bool small = m.spread < Range::kLeastVariance;
    const bool off_center = centered && mean * mean > Range::kMaxMeanSquaredPerVariance * m.spread;
    if (!row.any(large | small | off_center)) [[likely]] {
      return m;
    }

    const bool untouched = m.scale == 1 && m.pivot == 0;
    const bool down = untouched && large;
    const bool up = untouched && small && std::abs(mean) < Range::kLargestMeanToScaleUp;
    // A first pivot can miss a constant row's value by a rounding error; the next one hits it.
    const Real step = (m.pivot + mean) - m.pivot;
    const bool shift = !down && !up && off_center && step != 0;
    if (!row.any(down || up || shift)) {
      // A huge constant row is all zeros by now. Its spread is eps, which scaling down has lost.
      if (variance == 0 && m.scale < 1) return {0, eps, 1, m.original_mean()};
      return m;
    }
    const Real scale = down ? Range::kDown : (up ? Range::kUp : 1);
    const Real pivot = shift ? step : 0;
    row.rebase(scale, pivot);
    m.scale *= scale;
    m.pivot += pivot;
    scaled_eps = scaled_eps * scale * scale;
  }
}

}  // namespace fused_norm
