// Writes a thread's values as 8-bit codes.
#pragma once

#include <cuda_fp8.h>

#include "core/codes.h"
#include "cuda/tile.cuh"

namespace fused_norm::cuda {

// Four codes, the first in the low byte.
template <DType kDType, class Real>
FN_KERNEL uint32_t pack_codes(const Real* values) {
  const auto pair = [&](int i) -> uint32_t {
    const float2 two{static_cast<float>(values[i]), static_cast<float>(values[i + 1])};
    if constexpr (kDType == DType::kInt8) {
      return __byte_perm(ptx::nearest_int8(two.x), ptx::nearest_int8(two.y), 0x40);
    } else if constexpr (ptx::kConvertsFloat8) {
      return __nv_cvt_float2_to_fp8x2(two, __NV_SATFINITE,
                                      kDType == DType::kFloat8E4M3 ? __NV_E4M3 : __NV_E5M2);
    } else {
      // CUDA's own conversion would go through float64 on these cards.
      return encode<kDType, uint32_t>(two.x) | encode<kDType, uint32_t>(two.y) << 8;
    }
  };
  return __byte_perm(pair(0), pair(2), 0x5410);
}

// With kAligned, the codes are known to be whole, aligned vectors of kLength bytes.
template <bool kAligned, int kLength, class Real, int kSize>
FN_KERNEL void write_codes(const Rows& rows, int slot, const Span& span,
                           const Tile<Real, kSize>& tile) {
  uint32_t words[kSize / 4];
  visit_codes(rows.dtype(slot), [&]<DType kDType>() {
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) words[i] = pack_codes<kDType>(&tile.at[4 * i]);
  });
  const int64_t step = kAligned ? 1 : rows.column_step[slot];
  std::byte* start = rows.address(slot, span.row, span.first * step);
  if (kAligned || (step == 1 && reinterpret_cast<uintptr_t>(start) % kLength == 0 &&
                   span.count % kLength == 0)) {
#pragma unroll
    for (int k = 0; k < kSize / kLength; ++k) {
      const int column = span.vector(k) * kLength;
      if constexpr (kLength == 8) {
        ptx::store(start + column, uint64_t{words[2 * k + 1]} << 32 | words[2 * k],
                   column < span.count);
      } else {
        ptx::store(start + column, words[k], column < span.count);
      }
    }
  } else if constexpr (!kAligned) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const int column = ptx::pinned(span.vector(i / kLength)) * kLength + i % kLength;
      if (column < span.count)
        start[column * step] = static_cast<std::byte>(words[i / 4] >> i % 4 * 8);
    }
  }
}

}  // namespace fused_norm::cuda
