// Moves the first `count` elements of a SIMD vector, and touches no memory after them.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <bit>
#include <cstring>

namespace fused_norm::cpu::CPU_CAPABILITY {

// The other lanes are zeros.
template <class T>
at::vec::Vectorized<T> load_partial(const T* source, int count) {
#ifdef CPU_CAPABILITY_AVX2
  // AVX2 masks only whole words. ATen copies through a buffer instead, whose reload stalls.
  if constexpr (sizeof(T) <= 4) {
    const unsigned bytes = count * sizeof(T);
    const __m256i words = _mm256_set1_epi32(static_cast<int>(bytes / 4));
    const __m256i index = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    __m256i bits = _mm256_maskload_epi32(reinterpret_cast<const int*>(source),
                                         _mm256_cmpgt_epi32(words, index));
    if (bytes % 4 != 0) {
      const auto* rest = reinterpret_cast<const uint8_t*>(source) + (bytes & ~3U);
      uint16_t pair = 0;
      if (sizeof(T) == 2 || (bytes & 2) != 0) std::memcpy(&pair, rest, 2);
      const int last = pair | ((bytes & 1) != 0 ? rest[bytes & 2] << 8 * (bytes & 2) : 0);
      bits = _mm256_blendv_epi8(bits, _mm256_set1_epi32(last), _mm256_cmpeq_epi32(words, index));
    }
    return std::bit_cast<at::vec::Vectorized<T>>(bits);
  }
#endif
  return at::vec::Vectorized<T>::loadu(source, count);
}

// Copies fewer than 2 * kLargest elements, in pieces of fixed sizes.
template <int kLargest, class T>
void store_in_pieces(T* target, const T* values, int count) {
#pragma GCC unroll 5
  for (int piece = kLargest; piece > 0; piece /= 2) {
    if ((count & piece) == 0) continue;
    const int first = count & -2 * piece;
    std::memcpy(static_cast<void*>(target + first), values + first, piece * sizeof(T));
  }
}

// `values` holds a whole vector.
template <class T>
void store_partial(T* target, const T* values, int count) {
#ifdef CPU_CAPABILITY_AVX2
  // ATen calls memcpy, and AMD's masked stores are slow.
  store_in_pieces<32 / sizeof(T)>(target, values, count);
#else
  at::vec::Vectorized<T>::loadu(values).store(target, count);
#endif
}

}  // namespace fused_norm::cpu::CPU_CAPABILITY
