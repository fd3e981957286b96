// Quantises a thread's values to 8 bits, and writes them.
#pragma once

#include <cuda_fp8.h>

#include "cuda/tile.cuh"
#include "rows/ops/quantize.h"

namespace fused_norm::cuda {

// Four quantised values, the first in the low byte.
template <DType kDType, class Real>
FN_KERNEL uint32_t pack_quantized(const Real* values) {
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

// Contiguous quantised values from `start` on, which may lie anywhere. Each lane takes bytes from
// its neighbour to fill aligned words; the first bytes and the last go one by one.
template <class Word, int kVectors>
FN_KERNEL void write_realigned(std::byte* start, const Span& span,
                               const Tile<Word, kVectors>& quantized) {
  constexpr int kLength = sizeof(Word);
  const auto write_bytes = [](std::byte* target, Word word, int count) {
#pragma unroll
    for (int i = 0; i < kLength - 1; ++i) {
      if (i < count) target[i] = static_cast<std::byte>(word >> 8 * i);
    }
  };
  const int head = min(static_cast<int>(-reinterpret_cast<uintptr_t>(start) % kLength), span.count);
  if (span.lane == 0) write_bytes(start, quantized.at[0], head);
  Word last = 0;
  int last_column = span.count;
#pragma unroll
  for (int k = 0; k < kVectors; ++k) {
    // The last lane's neighbour is the first lane's next vector.
    const Word given = span.lane == 0 ? quantized.at[(k + 1) % kVectors] : quantized.at[k];
    const Word next = __shfl_sync(kAllLanes, given, span.lane + 1, span.lanes);
    const Word word = quantized.at[k] >> 8 * head | next << 1 << (8 * (kLength - head) - 1);
    const int column = head + span.vector(k) * kLength;
    const int left = span.count - column;
    ptx::store(start + column, word, left >= kLength);
    if (left > 0 && left < kLength) {
      last = word;
      last_column = column;
    }
  }
  if (last_column < span.count) write_bytes(start + last_column, last, span.count - last_column);
}

// A word for each vector of kLength values.
template <int kLength, class Real, int kSize>
FN_KERNEL auto quantize(DType dtype, const Tile<Real, kSize>& tile) {
  using Word = std::conditional_t<kLength == 8, uint64_t, uint32_t>;
  constexpr int kVectors = kSize / kLength;
  Tile<Word, kVectors> quantized;
  visit_quantized(dtype, [&]<DType kDType>() {
    quantized = Tile<Word, kVectors>::generate([&](int k) -> Word {
      const Real* values = &tile.at[k * kLength];
      if constexpr (kLength == 4)
        return pack_quantized<kDType>(values);
      else
        return uint64_t{pack_quantized<kDType>(values + 4)} << 32 | pack_quantized<kDType>(values);
    });
  });
  return quantized;
}

// With kAligned, the quantised values are known to be whole, aligned vectors of kLength bytes.
template <bool kAligned, int kLength, class Real, int kSize>
FN_KERNEL void write_quantized(const Rows& rows, int slot, const Span& span,
                               const Tile<Real, kSize>& tile) {
  constexpr int kVectors = kSize / kLength;
  const auto quantized = quantize<kLength>(rows.dtype(slot), tile);
  const int64_t step = kAligned ? 1 : rows.column_step[slot];
  std::byte* start = rows.address(slot, span.row, span.first * step);
  if (kAligned ||
      (step == 1 &&
       __all_sync(kAllLanes, (reinterpret_cast<uintptr_t>(start) | span.count) % kLength == 0))) {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const int column = span.vector(k) * kLength;
      ptx::store(start + column, quantized.at[k], column < span.count);
    }
  } else if (kVectors > 1 && (kLength == 8 || step == 1)) {  // only MixedIo has other steps
    write_realigned(start, span, quantized);
  } else {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const int first = ptx::pinned(span.vector(k)) * kLength;
      std::byte* address = start + first * step;
#pragma unroll
      for (int i = 0; i < kLength; ++i, address += step)
        ptx::store_low_byte(address, quantized.at[k] >> i * 8, i < span.count - first);
    }
  }
}

}  // namespace fused_norm::cuda
