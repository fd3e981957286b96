// Conversions between elements in memory and tiles.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "rows/cpu/exponential.h"
#include "rows/cpu/partial.h"
#include "rows/cpu/tile.h"
#include "rows/ops/quantize.h"

// Inlines all that it calls, and is itself compiled once.
#define FN_OUT_OF_LINE [[gnu::flatten, gnu::noinline]]
// AVX2 and AVX-512 move part of a vector with a few instructions. Elsewhere that takes so much code
// that inlining it would lengthen the build.
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
#define FN_AVX
#define FN_INLINE_ON_AVX inline
#else
#define FN_INLINE_ON_AVX FN_OUT_OF_LINE
#endif

namespace fused_norm::cpu::CPU_CAPABILITY {

// Conversions between a tile of Real and as many contiguous elements of T.
template <class Real, class T>
struct Codec {
  static constexpr int kSize = Tile<Real>::size();
  // Narrowing a double goes through float, as PyTorch's does.
  using Via = std::conditional_t<std::is_same_v<T, double>, double, float>;

  static Tile<Real> load(const T* source) {
    if constexpr (std::is_same_v<T, Real>) {
      return Tile<Real>::load(source);
    } else if constexpr (std::is_same_v<Real, float>) {
      Tile<float> tile;
      at::vec::load_to_float(source, tile.low);
      at::vec::load_to_float(source + kSize / 2, tile.high);
      return tile;
    } else {
      std::array<Real, kSize> values;
      for (int i = 0; i < kSize; ++i) values[i] = static_cast<Via>(source[i]);
      return Tile<Real>::load(values.data());
    }
  }

  static void store(T* target, const Tile<Real>& tile) {
    if constexpr (std::is_same_v<T, Real>) {
      tile.store(target);
    } else if constexpr (std::is_same_v<Real, float>) {
      at::vec::convert_from_float<T>(tile.low, tile.high).store(target);
    } else {
      std::array<Real, kSize> values;
      tile.store(values.data());
      for (int i = 0; i < kSize; ++i) target[i] = static_cast<Via>(values[i]);
    }
  }

  static Tile<Real> round(const Tile<Real>& tile) {
    if constexpr (std::is_same_v<T, Real>) {
      return tile;
    } else if constexpr (std::is_same_v<Real, float>) {
      const auto [low, high] =
          at::vec::convert_to_float<T>(at::vec::convert_from_float<T>(tile.low, tile.high));
      return {low, high};
    } else {
      std::array<T, kSize> values;
      store(values.data(), tile);
      return load(values.data());
    }
  }
};

// A tile is the even columns and then the odd ones, which a shift and a mask get from a pair of
// bfloat16.
struct PairCodec {
  using Packed = at::vec::Vectorized<at::BFloat16>;
  static constexpr uint32_t kHigh = 0xffff0000;

  static Tile<float> load(const at::BFloat16* source) {
    const auto pairs = std::bit_cast<Words>(Packed::loadu(source));
    return {std::bit_cast<Floats>(pairs << 16), std::bit_cast<Floats>(pairs & kHigh)};
  }
  static void store(at::BFloat16* target, const Tile<float>& tile) {
    // Rounding could carry out of a NaN with low bits set, such as the one ATen's maximum makes.
    const auto high = [](const Floats& x) {
      return nearest(Floats::blendv(Floats(NAN), x, x == x));
    };
    std::bit_cast<Packed>(high(tile.low) >> 16 | (high(tile.high) & kHigh)).store(target);
  }
  // For values computed from bfloat16 operands alone, whose NaNs have no low bits set.
  static Tile<float> round(const Tile<float>& tile) {
    return {std::bit_cast<Floats>(nearest(tile.low) & kHigh),
            std::bit_cast<Floats>(nearest(tile.high) & kHigh)};
  }

  // The nearest bfloat16, ties to even, in the high half of each word.
  static Words nearest(const Floats& values) {
    const auto bits = std::bit_cast<Words>(values);
    return bits + 0x7fff + (bits >> 16 & 1);
  }
};

template <class Real>
struct ByteCodec {
  static Tile<Real> load(const uint8_t* source) {
    constexpr int kHalf = Tile<Real>::size() / 2;
    const auto half = [](const uint8_t* bytes) -> at::vec::Vectorized<Real> {
#ifdef CPU_CAPABILITY_AVX2
      if constexpr (std::is_same_v<Real, float>)  // without the buffer; see load_partial
        return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes)));
#endif
      return at::vec::convert<Real>(at::vec::Vectorized<uint8_t>::loadu(bytes, kHalf));
    };
    return {half(source), half(source + kHalf)};
  }
};

// A row's last `count` elements, and zeros after them.
template <class Real, class Codec, class T>
FN_INLINE_ON_AVX Tile<Real> load_tail(const T* source, int count) {
  constexpr int kSize = Tile<Real>::size();
  constexpr int kLanes = at::vec::Vectorized<T>::size();
  T values[std::max(kSize, kLanes)];
#pragma GCC unroll 4
  for (int i = 0; i < kSize; i += kLanes) {
    load_partial(source + i, std::clamp(count - i, 0, kLanes)).store(values + i);
  }
  return Codec::load(values);
}

template <class Real, class Codec, class T>
FN_INLINE_ON_AVX void store_tail(T* target, int count, Tile<Real> tile) {
  constexpr int kSize = Tile<Real>::size();
  constexpr int kLanes = at::vec::Vectorized<T>::size();
  T values[std::max(kSize, kLanes)];
  Codec::store(values, tile);
#pragma GCC unroll 4
  for (int i = 0; i < kSize; i += kLanes) {
    if (i < count) store_partial(target + i, values + i, std::min(count - i, kLanes));
  }
}

template <size_t kBytes>
FN_OUT_OF_LINE void copy_strided(void* target, int64_t target_step, const void* source,
                                 int64_t source_step, int count) {
#pragma GCC unroll 4
  for (int i = 0; i < count; ++i) {
    std::memcpy(static_cast<std::byte*>(target) + i * target_step,
                static_cast<const std::byte*>(source) + i * source_step, kBytes);
  }
}

// No vector register survives a call. So the calls for elements with gaps are marked as rare, and
// are handed no tile: else the loops around them keep their tiles on the stack for any elements.
template <class T>
bool has_gaps(int64_t step) {
  return __builtin_expect_with_probability(step != sizeof(T), 1, 0.001) != 0;
}

// Up to a tile of elements that lie `step` bytes apart.
template <class Real, class Codec, class T>
Tile<Real> load_elements(const std::byte* source, int64_t step, int count) {
  const auto* elements = reinterpret_cast<const T*>(source);
  T gathered[Tile<Real>::size()];
  if (has_gaps<T>(step)) {
    copy_strided<sizeof(T)>(gathered, sizeof(T), source, step, count);
    elements = gathered;
  }
  return count < Tile<Real>::size() ? load_tail<Real, Codec>(elements, count)
                                    : Codec::load(elements);
}

template <class Real, class Codec, class T>
void store_elements(std::byte* target, int64_t step, int count, const Tile<Real>& tile) {
  T scattered[Tile<Real>::size()];
  T* elements = has_gaps<T>(step) ? scattered : reinterpret_cast<T*>(target);
  count < Tile<Real>::size() ? store_tail<Real, Codec>(elements, count, tile)
                             : Codec::store(elements, tile);
  if (has_gaps<T>(step)) copy_strided<sizeof(T)>(target, step, scattered, sizeof(T), count);
}

// Each word holds a byte.
template <int kVectors>
auto narrow_to_bytes(const Words (&words)[kVectors]) {
  using Bytes [[gnu::vector_size(sizeof(Floats) / 4)]] = uint8_t;
  using Result = std::array<std::byte, kVectors * sizeof(Bytes)>;
#ifdef CPU_CAPABILITY_AVX2
  if constexpr (kVectors == 2) {  // GCC's own conversion takes twice the shuffles
    const __m256i shorts =
        _mm256_packus_epi32(std::bit_cast<__m256i>(words[0]), std::bit_cast<__m256i>(words[1]));
    const __m128i bytes =
        _mm_packus_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
    return std::bit_cast<Result>(_mm_shuffle_epi32(bytes, 0xd8));
  }
#endif
  Bytes bytes[kVectors];
#pragma GCC unroll 2
  for (int i = 0; i < kVectors; ++i) bytes[i] = __builtin_convertvector(words[i], Bytes);
  return std::bit_cast<Result>(bytes);
}

// Quantises a tile's first `count` values, and writes them `step` bytes apart.
template <class Real>
FN_INLINE_ON_AVX void store_quantized(std::byte* target, int64_t step, int count, DType dtype,
                                      Tile<Real> tile) {
  using Native [[gnu::vector_size(sizeof(Floats))]] = float;
  constexpr int kSize = Tile<Real>::size();
  constexpr int kVectors = kSize / Floats::size();
  Native values[kVectors];
  Words quantized[kVectors];
  Codec<Real, float>::store(reinterpret_cast<float*>(values), tile);
  visit_quantized(dtype, [&]<DType kDType>() {
#pragma GCC unroll 2
    for (int i = 0; i < kVectors; ++i) quantized[i] = encode<kDType, Words>(values[i]);
  });
  const auto bytes = narrow_to_bytes(quantized);
  if (has_gaps<std::byte>(step)) {
    const auto scattered = bytes;
    return copy_strided<1>(target, step, scattered.data(), 1, count);
  }
  if (count < kSize) return store_in_pieces<kSize / 2>(target, bytes.data(), count);
  std::memcpy(target, bytes.data(), kSize);
}

}  // namespace fused_norm::cpu::CPU_CAPABILITY
