#include <ATen/cpu/vec/vec.h>

#include <algorithm>

#include "rows/cpu/kernels.h"

namespace fused_norm::cpu::CPU_CAPABILITY {
namespace {

template <class T>
void transpose_as(const Matrix& source, const Matrix& target, int64_t rows, int64_t columns) {
  constexpr int64_t kSide = 64 / sizeof(T);  // the most that ATen takes at once
  for (int64_t row = 0; row < rows; row += kSide) {
    for (int64_t column = 0; column < columns; column += kSide) {
      at::vec::transpose_mxn<T>(
          reinterpret_cast<const T*>(source.data + row * source.step) + column,
          source.step / sizeof(T), reinterpret_cast<T*>(target.data + column * target.step) + row,
          target.step / sizeof(T), std::min(kSide, rows - row), std::min(kSide, columns - column));
    }
  }
}

}  // namespace

[[gnu::flatten]] void transpose(const Matrix& source, const Matrix& target, int64_t rows,
                                int64_t columns, int element_size) {
  if (element_size == 4) return transpose_as<float>(source, target, rows, columns);
  transpose_as<at::BFloat16>(source, target, rows, columns);
}

}  // namespace fused_norm::cpu::CPU_CAPABILITY
