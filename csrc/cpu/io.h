// Moves tiles of two SIMD vectors between memory and registers.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <array>
#include <type_traits>

#include "core/rows.h"
#include "core/stepwise.h"

namespace fused_norm::cpu::CPU_CAPABILITY {

template <class Real>
using Tile = at::vec::VectorizedN<Real, 2>;

// Conversions between a tile of Real and `count` contiguous elements of T.
template <class Real, class T>
struct Codec {
  static constexpr int kSize = Tile<Real>::size();
  // Narrowing a double goes through float, as PyTorch's does.
  using Via = std::conditional_t<std::is_same_v<T, double>, double, float>;

  static Tile<Real> load(const T* source, int count) {
    if constexpr (std::is_same_v<T, Real>) {
      return count == kSize ? Tile<Real>::loadu(source) : Tile<Real>::loadu(source, count);
    } else if constexpr (std::is_same_v<Real, float>) {
      return widen(at::vec::Vectorized<T>::loadu(source, count));
    } else {
      std::array<Real, kSize> values{};
      for (int i = 0; i < count; ++i) values[i] = static_cast<Via>(source[i]);
      return Tile<Real>::loadu(values.data());
    }
  }

  static void store(T* target, int count, const Tile<Real>& tile) {
    if constexpr (std::is_same_v<T, Real>) {
      count == kSize ? tile.store(target) : tile.store(target, count);
    } else if constexpr (std::is_same_v<Real, float>) {
      narrow(tile).store(target, count);
    } else {
      std::array<Real, kSize> values;
      tile.store(values.data());
      for (int i = 0; i < count; ++i) target[i] = static_cast<Via>(values[i]);
    }
  }

  static Tile<Real> round(const Tile<Real>& tile) {
    if constexpr (std::is_same_v<T, Real>) {
      return tile;
    } else if constexpr (std::is_same_v<Real, float>) {
      return widen(narrow(tile));
    } else {
      std::array<T, kSize> values;
      store(values.data(), kSize, tile);
      return load(values.data(), kSize);
    }
  }

 private:
  static Tile<float> widen(const at::vec::Vectorized<T>& packed) {
    const auto [low, high] = at::vec::convert_to_float<T>(packed);
    return {low, high};
  }
  static at::vec::Vectorized<T> narrow(const Tile<float>& tile) {
    return at::vec::convert_from_float<T>(tile[0], tile[1]);
  }
};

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

// Every operand is contiguous and of type Uniform. With void, each has its own dtype and stride.
template <class RealType, class Uniform>
struct Io : StepwiseArithmetic<Io<RealType, Uniform>> {
  using Real = RealType;
  using Tile = CPU_CAPABILITY::Tile<Real>;
  static constexpr int kSize = Tile::size();

  const Rows& rows;
  Features features;
  const RowStarts& starts;
  int64_t first;  // column
  int count;

  bool has(int feature) const { return features.has(feature); }

  // The processor overlaps loads by itself, so a request is only the operand's number.
  static int request(int slot) { return slot; }
  static int request_shared(int slot) { return slot; }
  static int request_ahead(int slot) { return slot; }
  static int claim(int slot) { return slot; }

  Tile read(int slot) const {
    return with_type(rows.dtype(slot), [&]<class T>(T) {
      if (contiguous<T>(slot)) return Codec<Real, T>::load(element<T>(slot, 0), count);
      std::array<T, kSize> gathered{};
      for (int i = 0; i < count; ++i) gathered[i] = *element<T>(slot, i);
      return Codec<Real, T>::load(gathered.data(), kSize);
    });
  }

  void write(int slot, const Tile& tile) const {
    with_type(rows.dtype(slot), [&]<class T>(T) {
      if (contiguous<T>(slot)) return Codec<Real, T>::store(element<T>(slot, 0), count, tile);
      std::array<T, kSize> values;
      Codec<Real, T>::store(values.data(), kSize, tile);
      for (int i = 0; i < count; ++i) *element<T>(slot, i) = values[i];
    });
  }

  Tile round(const Tile& tile, DType dtype) const {
    return with_type(dtype, [&]<class T>(T) { return Codec<Real, T>::round(tile); });
  }

 private:
  static constexpr bool kMixed = std::is_void_v<Uniform>;

  template <class Function>
  static decltype(auto) with_type(DType dtype, Function function) {
    if constexpr (kMixed) {
      return visit<Real>(dtype, function);
    } else {
      return function(Uniform{});
    }
  }

  template <class T>
  int64_t step(int slot) const {
    return kMixed ? rows.column_step[slot] : sizeof(T);
  }
  template <class T>
  bool contiguous(int slot) const {
    return step<T>(slot) == sizeof(T);
  }
  template <class T>
  T* element(int slot, int i) const {
    return reinterpret_cast<T*>(starts[slot] + (first + i) * step<T>(slot));
  }
};

}  // namespace fused_norm::cpu::CPU_CAPABILITY
