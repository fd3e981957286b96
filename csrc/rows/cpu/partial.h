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
  if constexpr (sizeof(T) == 2 || sizeof(T) == 4) {
    const __m256i words = _mm256_set1_epi32(count * sizeof(T) / 4);
    const __m256i index = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    __m256i bits = _mm256_maskload_epi32(reinterpret_cast<const int*>(source),
                                         _mm256_cmpgt_epi32(words, index));
    if constexpr (sizeof(T) == 2) {
      if (count % 2 == 1)
        bits = _mm256_blendv_epi8(bits, _mm256_set1_epi32(source[count - 1].x),
                                  _mm256_cmpeq_epi32(words, index));
    }
    return std::bit_cast<at::vec::Vectorized<T>>(bits);
  }
#endif
  return at::vec::Vectorized<T>::loadu(source, count);
}

// `values` holds a whole vector.
template <class T>
void store_partial(T* target, const T* values, int count) {
#ifdef CPU_CAPABILITY_AVX2
  // In pieces of fixed sizes: ATen calls memcpy, and AMD's masked stores are slow.
#pragma GCC unroll 5
  for (int piece = 32 / sizeof(T); piece > 0; piece /= 2) {
    if ((count & piece) == 0) continue;
    const int first = count & -2 * piece;
    std::memcpy(static_cast<void*>(target + first), values + first, piece * sizeof(T));
  }
#else
  at::vec::Vectorized<T>::loadu(values).store(target, count);
#endif
}

}  // namespace fused_norm::cpu::CPU_CAPABILITY
