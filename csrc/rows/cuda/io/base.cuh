// What every Io shares: a span of a row, and the ways to ask for an operand.
#pragma once

#include <numbers>

#include "cuda/ptx.cuh"
#include "cuda/tile.cuh"
#include "rows/cuda/io/mask.cuh"
#include "rows/cuda/io/quantize.cuh"
#include "rows/ops/stepwise.h"
#include "rows/plan/row_variants.h"
#include "rows/rows.h"

namespace fused_norm::cuda {

// Derived supplies `fetch(slot, route)`, which issues the loads and does not wait for them.
template <class Derived, class RealType, int kVectorCount, int kVectorLength>
struct IoBase : StepwiseArithmetic<Derived> {
  using Real = RealType;
  using Tile = cuda::Tile<Real, kVectorCount * kVectorLength>;
  static constexpr int kVectors = kVectorCount;
  static constexpr int kLength = kVectorLength;
  static constexpr bool kWholeVectors = false;  // whether a row always ends on a whole vector
  static constexpr int kElementSize = 0;        // of every operand, if they have the same
  static constexpr bool kStages = false;

  FN_KERNEL IoBase(const Rows& rows, Features features, const Span& span)
      : rows(rows), features(features), span(span) {}

  const Rows& rows;
  Features features;
  Span span;

  FN_KERNEL bool has(int feature) const { return features.has(feature); }

  FN_KERNEL auto request(int slot) const { return optional(slot, span.route); }
  FN_KERNEL auto request_shared(int slot) const { return optional(slot, ptx::Route::kCached); }

  // One vector a thread is the shape of launches that wait on latency: they load the store's
  // operands together with the row. The others need those registers for the row itself.
  FN_KERNEL auto request_ahead(int slot) const {
    if constexpr (kVectors == 1) {
      return request_shared(slot);
    } else {
      return slot;
    }
  }
  template <class Request>
  FN_KERNEL auto claim(const Request& request) const {
    if constexpr (kVectors == 1) {
      return request;
    } else {
      return self().fetch(request, ptx::Route::kCached);
    }
  }

  // A hint that an operand which no cache holds will be claimed.
  FN_KERNEL void expect(int) const {}

  FN_KERNEL auto request_parameter(int slot) const { return request_ahead(slot); }
  template <class Request, class Use>
  FN_KERNEL Tile with_parameter(const Request& request, Use use) const {
    return use(self().read(claim(request)));
  }

  static FN_KERNEL Tile exp(const Tile& x) {
    return Tile::generate([&](int i) {
      if constexpr (std::is_same_v<Real, double>) {
        return ::exp(x.at[i]);
      } else {
        return power_of_two(x.at[i] * std::numbers::log2e_v<float>);
      }
    });
  }
  static FN_KERNEL Tile tanh(const Tile& x) {
    return Tile::generate([&](int i) { return std::tanh(x.at[i]); });
  }
  static FN_KERNEL Tile silu(const Tile& x) {
    const Tile divisor = Tile(1) + exp(x * Tile(-1));
    return Tile::generate([&](int i) {
      if constexpr (std::is_same_v<Real, double>) {
        return x.at[i] / divisor.at[i];
      } else {
        return x.at[i] * reciprocal(divisor.at[i]);
      }
    });
  }
  static FN_KERNEL Tile at_least(const Tile& x, Real low) {
    return Tile::generate([&](int i) { return maximum(x.at[i], low); });
  }

  FN_KERNEL void write_quantized(int slot, const Tile& tile) const {
    cuda::write_quantized<Derived::kWholeVectors, kLength>(rows, slot, span, tile);
  }

  FN_KERNEL auto request_mask(int slot) const {
    Mask<kVectors, kLength> mask;
    if (has(slot)) mask.fetch(rows, slot, span);
    return mask;
  }
  // These put -inf in place of what they do not keep.
  FN_KERNEL Tile keep_where(const Tile& x, const Mask<kVectors, kLength>& mask) const {
    return Tile::generate([&](int i) { return mask.keeps(i) ? x.at[i] : kMinusInfinity; });
  }
  FN_KERNEL Tile keep_columns(const Tile& x, int64_t bound, bool below) const {
    const int local = static_cast<int>(max(min(bound - span.first, int64_t{1} << 20), int64_t{0}));
    return Tile::generate([&](int i) {
      const int left = local - span.vector(i / kLength) * kLength;
      return (i % kLength < left) == below ? x.at[i] : kMinusInfinity;
    });
  }
  // Fills up the vector in which the span ends.
  FN_KERNEL Tile end_with_minus_infinity(Tile x) const {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const int left = span.count - column(k * kLength);
      if (left <= 0 || left >= kLength) continue;
      const int kept = ptx::pinned(left);
#pragma unroll
      for (int i = 1; i < kLength; ++i) {
        if (i >= kept) x.at[k * kLength + i] = kMinusInfinity;
      }
    }
    return x;
  }
  FN_KERNEL const Position& position() const { return span.row; }

  // The column, within the span, of a tile's element.
  FN_KERNEL int column(int element) const {
    return span.vector(element / kLength) * kLength + element % kLength;
  }

  FN_KERNEL uintptr_t addresses() const { return 1; }

 private:
  FN_KERNEL const Derived& self() const { return static_cast<const Derived&>(*this); }

  FN_KERNEL auto optional(int slot, ptx::Route route) const {
    decltype(self().fetch(slot, route)) raw;
    if (has(slot)) raw = self().fetch(slot, route);
    return raw;
  }
};

// Every operand is contiguous and of type T.
template <class Derived, class T, int kVectors, int kLength>
struct ContiguousIo : IoBase<Derived, float, kVectors, kLength> {
  using Tile = typename ContiguousIo::IoBase::Tile;
  static constexpr int kElementSize = sizeof(T);

  using ContiguousIo::IoBase::IoBase;

  FN_KERNEL Tile round(const Tile& tile, DType) const { return Packing<T>::round(tile); }

  // Parameters alone may have another dtype, in some Ios; see kWideParameters.
  FN_KERNEL bool wide() const { return sizeof(T) == 2 && this->has(kWideParameters); }
  FN_KERNEL const std::byte* wide_address(int slot) const {
    return this->rows.address(slot, this->span.row, this->span.first * 4 + 2 * offset(0));
  }

  // Offsets are in bytes from the span's start.
  FN_KERNEL int bytes() const { return this->span.count * sizeof(T); }
  FN_KERNEL int offset(int k) const { return this->span.vector(k) * (kLength * kElementSize); }
  // Of this lane's first vector.
  FN_KERNEL std::byte* address(int slot) const {
    return this->rows.address(slot, this->span.row, this->span.first * sizeof(T) + offset(0));
  }

  // Something that is not zero and depends on every address, to have them computed early.
  FN_KERNEL uintptr_t addresses() const {
    uintptr_t all = 0;
#pragma unroll
    for (int slot = 0; slot < kFirstStatistic; ++slot) {
      if (this->has(slot)) all |= reinterpret_cast<uintptr_t>(address(slot));
    }
    return all;
  }
};

}  // namespace fused_norm::cuda
