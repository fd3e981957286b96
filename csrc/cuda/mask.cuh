// A thread's share of a boolean mask, in any layout.
#pragma once

#include "cuda/ptx.cuh"
#include "cuda/tile.cuh"

namespace fused_norm::cuda {

template <int kVectors, int kLength>
class Mask {
 public:
  FN_KERNEL void fetch(const Rows& rows, int slot, const Span& span) {
    const int64_t step = rows.column_step[slot];
    const std::byte* start = rows.address(slot, span.row, span.first * step);
    const auto low_bits = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(start));
    // Whole words may take in the next row's bytes, but none past the tensor's end.
    const uint32_t after = (low_bits + span.count + 3) & ~3U;
    if (step == 1 && after - rows.end[slot] - 1 >= 3) [[likely]] {
      fetch_words(start, low_bits % 4, span);
    } else {
      fetch_bytes(start, step, span);
    }
  }

  FN_KERNEL bool keeps(int element) const {
    const uint32_t* word = &words_[element / kLength][element % kLength / 4];
    return (__funnelshift_r(word[0], word[1], shift_) & 0xffU << element % 4 * 8) != 0;
  }

 private:
  static constexpr int kWords = kLength / 4;

  FN_KERNEL void fetch_words(const std::byte* start, int skew, const Span& span) {
    shift_ = skew * 8;
    const int needed = span.count == 0 ? 0 : skew + span.count;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const int offset = span.vector(k) * kLength;
#pragma unroll
      for (int i = 0; i <= kWords; ++i) {
        const bool wanted = 4 * i < needed - offset && (i < kWords || skew != 0);
        words_[k][i] = ptx::load<uint32_t>(start - skew + offset + 4 * i, wanted);
      }
    }
  }

  FN_KERNEL void fetch_bytes(const std::byte* start, int64_t step, const Span& span) {
    shift_ = 0;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const int first = ptx::pinned(span.vector(k)) * kLength;
      uint64_t bytes = 0;
#pragma unroll 1
      for (int i = 0; i < min(kLength, span.count - first); ++i) {
        bytes |= uint64_t{__ldca(reinterpret_cast<const uint8_t*>(start + (first + i) * step))}
                 << i * 8;
      }
#pragma unroll
      for (int i = 0; i <= kWords; ++i) words_[k][i] = i < kWords ? bytes >> i * 32 : 0;
    }
  }

  uint32_t words_[kVectors][kWords + 1];
  int shift_;  // bits before a vector's first byte
};

}  // namespace fused_norm::cuda
