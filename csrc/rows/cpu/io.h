// The Ios that move one tile of a row.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>

#include "core/reductions.h"
#include "rows/cpu/codec.h"
#include "rows/ops/stepwise.h"
#include "rows/rows.h"

namespace fused_norm::cpu::CPU_CAPABILITY {

// Calls function(T{}) for the T that `dtype` names, which is no wider than Real.
template <class Real, class Function>
decltype(auto) visit(DType dtype, Function function) {
  if constexpr (std::is_same_v<Real, double>) {
    if (dtype == DType::kFloat64) return function(double{});
  }
  if (dtype == DType::kFloat32) return function(float{});
  if (dtype == DType::kBFloat16) return function(at::BFloat16{});
  return function(at::Half{});
}

using RowStarts = std::array<std::byte*, kFirstStatistic>;

template <class Derived, class RealType>
struct IoBase : StepwiseArithmetic<Derived> {
  using Real = RealType;
  using Tile = CPU_CAPABILITY::Tile<Real>;
  static constexpr int kSize = Tile::size();
  static constexpr bool kCompact = false;
  static constexpr Specialization
      kSpecialization{};                  // what is known of the features at compile time
  static constexpr int kElementSize = 0;  // of every operand, if they have the same

  const Rows& rows;
  Features features;
  const Position& row;
  const RowStarts& starts;
  int64_t first;  // column
  int count;

  // An Io may hold a tile's columns in another order, if it can restore theirs.
  static Tile to_column_order(const Tile& tile) { return tile; }
  static Tile from_column_order(const Tile& tile) { return tile; }

  bool has(int feature) const { return Derived::kSpecialization.fold(features).has(feature); }

  // The processor overlaps loads by itself, so a request is only the operand's number.
  static int request(int slot) { return slot; }
  static int request_shared(int slot) { return slot; }
  static int request_ahead(int slot) { return slot; }
  static int request_parameter(int slot) { return slot; }
  static int claim(int slot) { return slot; }
  static void expect(int) {}
  template <class Use>
  Tile with_parameter(int slot, Use use) const {
    return use(static_cast<const Derived&>(*this).read(slot));
  }

  // While one row is stored, memory would otherwise have no reads under way.
  void prefetch_row(int slot, int64_t ahead) const {
    if (!has(slot)) return;
    constexpr int kKnown = Derived::kElementSize;
    const std::byte* next = starts[slot] + ahead * rows.operand[slot].step[0] +
                            first * (kKnown != 0 ? kKnown : rows.column_step[slot]);
    __builtin_prefetch(next, 0, 2);
    if (kSize * (kKnown != 0 ? kKnown : sizeof(Real)) > 64) __builtin_prefetch(next + 64, 0, 2);
  }

  static Tile exp(const Tile& x) { return {exponential(x.low), exponential(x.high)}; }
  static Tile tanh(const Tile& x) {
    return {hyperbolic_tangent(x.low), hyperbolic_tangent(x.high)};
  }
  static Tile silu(const Tile& x) {
    const Tile e = exp(-x.abs());
    return x * select(x < Tile(0), e, Tile(1)) / (Tile(1) + e);
  }

  void write_quantized(int slot, const Tile& tile) const {
    const int64_t step = rows.column_step[slot];
    store_quantized<Real>(starts[slot] + first * step, step, count, rows.dtype(slot),
                          Derived::to_column_order(tile));
  }

  static int request_mask(int slot) { return slot; }
  const Position& position() const { return row; }

  // These put -inf in place of what they do not keep.
  Tile keep_where(const Tile& x, int slot) const {
    const Tile mask = read_as<ByteCodec<Real>, uint8_t>(slot, rows.column_step[slot]);
    return select(Derived::from_column_order(mask) == Tile(0), Tile(kMinusInfinity), x);
  }
  Tile keep_columns(const Tile& x, int64_t bound, bool below) const {
    if (bound <= first) return below ? Tile(kMinusInfinity) : x;
    if (bound >= first + kSize) return below ? x : Tile(kMinusInfinity);
    const Tile before = Derived::from_column_order(Tile::indices()) < Tile(bound - first);
    return below ? select(before, x, Tile(kMinusInfinity))
                 : select(before, Tile(kMinusInfinity), x);
  }

  template <class Codec, class T>
  Tile read_as(int slot, int64_t step) const {
    return load_elements<Real, Codec, T>(starts[slot] + first * step, step, count);
  }

  template <class Codec, class T>
  void write_as(int slot, int64_t step, const Tile& tile) const {
    store_elements<Real, Codec, T>(starts[slot] + first * step, step, count, tile);
  }
};

// Every operand is contiguous and of type T.
template <class T, Specialization kKnown>
struct UniformIo : IoBase<UniformIo<T, kKnown>, float> {
  static constexpr Specialization kSpecialization = kKnown;
  static constexpr int kElementSize = sizeof(T);
  static constexpr bool kPaired = std::is_same_v<T, at::BFloat16>;
  using Converter = std::conditional_t<kPaired, PairCodec, Codec<float, T>>;

  static Tile<float> to_column_order(const Tile<float>& tile) {
    return kPaired ? std::make_from_tuple<Tile<float>>(at::vec::interleave2(tile.low, tile.high))
                   : tile;
  }
  static Tile<float> from_column_order(const Tile<float>& tile) {
    return kPaired ? std::make_from_tuple<Tile<float>>(at::vec::deinterleave2(tile.low, tile.high))
                   : tile;
  }

  Tile<float> read(int slot) const { return this->template read_as<Converter, T>(slot, sizeof(T)); }
  void write(int slot, const Tile<float>& tile) const {
    this->template write_as<Converter, T>(slot, sizeof(T), tile);
  }
  static Tile<float> round(const Tile<float>& tile, DType) { return Converter::round(tile); }
};

// The same, but the weight and the bias are float32.
template <class T, Specialization kKnown>
struct WideParameterIo : UniformIo<T, kKnown> {
  template <class Use>
  Tile<float> with_parameter(int slot, Use use) const {
    return use(this->from_column_order(
        this->template read_as<Codec<float, float>, float>(slot, sizeof(float))));
  }
};

// Each operand has its own dtype and column stride.
template <class Derived, class Real>
struct AnyOperandIo : IoBase<Derived, Real> {
  Tile<Real> read(int slot) const {
    return visit<Real>(this->rows.dtype(slot), [&]<class T>(T) {
      return this->template read_as<Codec<Real, T>, T>(slot, this->rows.column_step[slot]);
    });
  }

  void write(int slot, const Tile<Real>& tile) const {
    visit<Real>(this->rows.dtype(slot), [&]<class T>(T) {
      this->template write_as<Codec<Real, T>, T>(slot, this->rows.column_step[slot], tile);
    });
  }

  static Tile<Real> round(const Tile<Real>& tile, DType dtype) {
    return visit<Real>(dtype, [&]<class T>(T) { return Codec<Real, T>::round(tile); });
  }
};

struct MixedIo : AnyOperandIo<MixedIo, float> {};

// The same behind calls, which is a fifth of the code.
template <class Real>
struct CompactIo : AnyOperandIo<CompactIo<Real>, Real> {
  using Base = AnyOperandIo<CompactIo, Real>;
  static constexpr bool kCompact = true;

  FN_OUT_OF_LINE Tile<Real> read(int slot) const { return Base::read(slot); }
  FN_OUT_OF_LINE void write(int slot, const Tile<Real>& tile) const { Base::write(slot, tile); }
  FN_OUT_OF_LINE void write_quantized(int slot, const Tile<Real>& tile) const {
    Base::write_quantized(slot, tile);
  }
  FN_OUT_OF_LINE static Tile<Real> round(const Tile<Real>& tile, DType dtype) {
    return Base::round(tile, dtype);
  }
  FN_OUT_OF_LINE static Tile<Real> exp(const Tile<Real>& x) { return Base::exp(x); }
  FN_OUT_OF_LINE static Tile<Real> tanh(const Tile<Real>& x) { return Base::tanh(x); }
  FN_OUT_OF_LINE static Tile<Real> silu(const Tile<Real>& x) { return Base::silu(x); }
};

// See FN_INLINE_ON_AVX.
#ifdef FN_AVX
using FastestMixedIo = MixedIo;
#else
using FastestMixedIo = CompactIo<float>;
#endif

}  // namespace fused_norm::cpu::CPU_CAPABILITY
