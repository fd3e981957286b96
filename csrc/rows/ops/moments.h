// A row's mean and variance, accurate for every finite row.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "core/reductions.h"

namespace fused_norm {

// The moments of x * scale - pivot, which is what the row holds once it is measured. Ordinary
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

// Takes one row's moments: two passes, the second centred on the first's mean.
template <class Row, class Real = typename Row::Real>
class Measurement {
 public:
  FN_KERNEL Measurement(Row& row, bool centered, Real inverse_width, Real eps)
      : row_(row), centered_(centered), inverse_width_(inverse_width), eps_(eps) {}

  FN_KERNEL Moments<Real> take() {
    // Apart from the loop, the usual row's passes are a little faster and twice the code.
    if constexpr (Row::kPeelsUsualCase) {
      two_passes();
      if (is_hard()) [[unlikely]] {
        while (rebase()) two_passes();
        return after_rebasing();
      }
      return m_;
    } else {
      do {
        two_passes();
      } while (is_hard() && rebase());
      return after_rebasing();
    }
  }

 private:
  using Range = SafeRange<Real>;
  using Tile = typename Row::Tile;

  FN_KERNEL Moments<Real> after_rebasing() const {
    // A huge constant row is all zeros by now. Its spread is eps, which scaling down has lost.
    if (variance_ == 0 && m_.scale < 1) return {0, eps_, 1, m_.original_mean()};
    return m_;
  }

  FN_KERNEL void two_passes() {
    if (centered_) m_.mean = row_.reduce(Sum{}, [](const Tile& x) { return x; }) * inverse_width_;
    // mean - x here and x - mean in the caller: one shared subtraction would keep a second copy
    // of the row in registers.
    const auto deviation = [this](const Tile& x) { return centered_ ? Tile(m_.mean) - x : x; };
    variance_ = row_.reduce(SumOfSquares{}, deviation) * inverse_width_;
    m_.spread = variance_ + eps_ * m_.scale * m_.scale;
  }

  FN_KERNEL bool is_hard() const { return row_.any(large() | small() | off_center()); }
  FN_KERNEL bool large() const { return !(m_.spread <= Range::kLargest); }
  FN_KERNEL bool small() const { return m_.spread < Range::kLeastVariance; }
  FN_KERNEL bool off_center() const {
    return centered_ && m_.mean * m_.mean > Range::kMaxMeanSquaredPerVariance * m_.spread;
  }

  // Rescales a row whose squares leave the exponent range, or shifts one whose mean dwarfs its
  // spread. Returns whether there is anything to measure again.
  FN_KERNEL bool rebase() {
    const bool untouched = m_.scale == 1 && m_.pivot == 0;
    const bool down = untouched && large();
    const bool up = untouched && small() && std::abs(m_.mean) < Range::kLargestMeanToScaleUp;
    // A first pivot can miss a constant row's value by a rounding error; the next one hits it.
    const Real step = !down && !up && off_center() ? (m_.pivot + m_.mean) - m_.pivot : 0;
    if (!row_.any(down || up || step != 0)) return false;
    const Real scale = down ? Range::kDown : (up ? Range::kUp : 1);
    row_.rebase(scale, step);
    m_.scale *= scale;
    m_.pivot += step;
    return true;
  }

  Row& row_;
  bool centered_;
  Real inverse_width_;
  Real eps_;
  Real variance_ = 0;
  Moments<Real> m_;
};

}  // namespace fused_norm
