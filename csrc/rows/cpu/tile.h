// A tile on the CPU: two SIMD vectors.
#pragma once

#include <ATen/cpu/vec/vec.h>

namespace fused_norm::cpu::CPU_CAPABILITY {

// ATen's VectorizedN loops over an array, which GCC then often leaves on the stack.
template <class Real>
struct Tile {
  using Vector = at::vec::Vectorized<Real>;

  Vector low;
  Vector high;

  Tile() = default;
  explicit Tile(Real value) : low(value), high(value) {}
  Tile(const Vector& first, const Vector& second) : low(first), high(second) {}

  static constexpr int size() { return 2 * Vector::size(); }
  static Tile indices() { return {Vector::arange(0, 1), Vector::arange(Vector::size(), 1)}; }
  static Tile load(const Real* source) {
    return {Vector::loadu(source), Vector::loadu(source + Vector::size())};
  }
  void store(Real* target) const {
    low.store(target);
    high.store(target + Vector::size());
  }

  Tile abs() const { return {low.abs(), high.abs()}; }
  Tile operator-() const { return {low.neg(), high.neg()}; }
  Tile operator+(const Tile& b) const { return {low + b.low, high + b.high}; }
  Tile operator-(const Tile& b) const { return {low - b.low, high - b.high}; }
  Tile operator*(const Tile& b) const { return {low * b.low, high * b.high}; }
  Tile operator/(const Tile& b) const { return {low / b.low, high / b.high}; }

  // Comparisons give masks for `select`.
  Tile operator<(const Tile& b) const { return {low < b.low, high < b.high}; }
  Tile operator==(const Tile& b) const { return {low == b.low, high == b.high}; }
  friend Tile select(const Tile& mask, const Tile& yes, const Tile& no) {
    return {Vector::blendv(no.low, yes.low, mask.low),
            Vector::blendv(no.high, yes.high, mask.high)};
  }

  friend Tile fmadd(const Tile& a, const Tile& b, const Tile& c) {
    return {at::vec::fmadd(a.low, b.low, c.low), at::vec::fmadd(a.high, b.high, c.high)};
  }
  friend Tile maximum(const Tile& a, const Tile& b) {
    return {at::vec::maximum(a.low, b.low), at::vec::maximum(a.high, b.high)};
  }
  friend Tile clamp_min(const Tile& a, const Tile& b) {
    return {at::vec::clamp_min(a.low, b.low), at::vec::clamp_min(a.high, b.high)};
  }
};

}  // namespace fused_norm::cpu::CPU_CAPABILITY
