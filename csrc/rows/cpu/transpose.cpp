// Transposes matrices of 2-byte or 4-byte elements.
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <cstring>

#include "rows/cpu/kernels.h"

namespace fused_norm::cpu::CPU_CAPABILITY {
namespace {

constexpr int64_t kLine = 64;

// T is float or BFloat16, and stands for its size.
template <class T>
struct Transposition {
  Matrix source;
  Matrix target;

  const T* from(int64_t row, int64_t column) const {
    return reinterpret_cast<const T*>(source.data + row * source.step) + column;
  }
  T* to(int64_t row, int64_t column) const {
    return reinterpret_cast<T*>(target.data + column * target.step) + row;
  }

  // At most a cache line each way. Only for AVX-512 does ATen do this with vectors.
  void by_aten(int64_t row, int64_t column, int64_t rows, int64_t columns) const {
    at::vec::transpose_mxn<T>(from(row, column), source.step / sizeof(T), to(row, column),
                              target.step / sizeof(T), rows, columns);
  }

  // A square of 16-byte vectors. Interleaving its upper and lower half, once for each bit of an
  // index, swaps the bits of rows and columns.
  static constexpr int kSide = 16 / sizeof(T);
  void square(int64_t row, int64_t column) const {
    using Vector [[gnu::vector_size(16)]] = std::conditional_t<kSide == 8, uint16_t, uint32_t>;
    Vector now[kSide];
#pragma GCC unroll 8
    for (int i = 0; i < kSide; ++i) std::memcpy(now + i, from(row + i, column), 16);
#pragma GCC unroll 3
    for (int bit = 1; bit < kSide; bit *= 2) {
      Vector next[kSide];
#pragma GCC unroll 4
      for (int i = 0; i < kSide / 2; ++i) {
        const Vector a = now[i];
        const Vector b = now[i + kSide / 2];
        if constexpr (kSide == 8) {
          next[2 * i] = __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
          next[2 * i + 1] = __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
        } else {
          next[2 * i] = __builtin_shufflevector(a, b, 0, 4, 1, 5);
          next[2 * i + 1] = __builtin_shufflevector(a, b, 2, 6, 3, 7);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kSide; ++i) now[i] = next[i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < kSide; ++i)
      std::memcpy(static_cast<void*>(to(row, column + i)), now + i, 16);
  }

  // Goes along the rows of the matrix with the longer step, whose lines would evict each other, in
  // pieces for which the other's lines stay in L1. The last squares overlap those before.
  void by_squares(int64_t rows, int64_t columns) const {
    constexpr int64_t kPiece = 2 * kLine;
    constexpr int64_t kAhead = 16;
    const bool gathers = source.step > target.step;
    const int64_t runs = gathers ? rows : columns;
    const int64_t length = gathers ? columns : rows;
    for (int64_t first = 0; first < length; first += kPiece) {
      for (int64_t run = 0; run < runs; run += kSide) {
        for (int64_t along = first; along < std::min(first + kPiece, length); along += kSide) {
          if (along % (kLine / sizeof(T)) == 0) {
#pragma GCC unroll 8
            for (int i = 0; i < kSide; ++i) {
              const int64_t later = run + kAhead + i;
              __builtin_prefetch(gathers ? from(later, along) : to(along, later));
            }
          }
          square(std::min(gathers ? run : along, rows - kSide),
                 std::min(gathers ? along : run, columns - kSide));
        }
      }
    }
  }

  void run(int64_t rows, int64_t columns) const {
#ifndef CPU_CAPABILITY_AVX512
    if (std::min(rows, columns) >= kSide) return by_squares(rows, columns);
#endif
    constexpr int64_t kMost = kLine / sizeof(T);
    for (int64_t row = 0; row < rows; row += kMost) {
      for (int64_t column = 0; column < columns; column += kMost)
        by_aten(row, column, std::min(kMost, rows - row), std::min(kMost, columns - column));
    }
  }
};

}  // namespace

[[gnu::flatten]] void transpose(const Matrix& source, const Matrix& target, int64_t rows,
                                int64_t columns, int element_size) {
  if (element_size == 4) return Transposition<float>{source, target}.run(rows, columns);
  Transposition<at::BFloat16>{source, target}.run(rows, columns);
}

}  // namespace fused_norm::cpu::CPU_CAPABILITY
