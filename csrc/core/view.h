// A strided array, free of any tensor class.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/dtype.h"

namespace fused_norm {

struct View {
  std::byte* data = nullptr;
  DType dtype{};
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;  // in elements, never negative

  // The step in bytes along the dimension `back` places before the last; zero where it broadcasts.
  int64_t step_from_back(size_t back) const {
    if (back >= sizes.size()) return 0;
    const size_t dim = sizes.size() - 1 - back;
    return sizes[dim] == 1 ? 0 : strides[dim] * size_of(dtype);
  }

  // Bytes from the first element's start to the last one's end. The view must not be empty.
  int64_t extent() const {
    int64_t last = 0;
    for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
    return (last + 1) * size_of(dtype);
  }
};

}  // namespace fused_norm
