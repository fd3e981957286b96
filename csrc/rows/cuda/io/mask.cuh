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
    if (step == 1 && (reinterpret_cast<uintptr_t>(start) | span.count) % kLength == 0) [[likely]] {
      fetch_vectors(start, span);
    } else if (step == 1) {
      fetch_words(start, rows.end[slot], span);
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

  FN_KERNEL void fetch_vectors(const std::byte* start, const Span& span) {
    using Vector = std::conditional_t<kWords == 1, uint32_t, uint64_t>;
    shift_ = 0;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const int offset = span.vector(k) * kLength;
      set(k, ptx::load<Vector>(start + offset, offset < span.count));
    }
  }

  FN_KERNEL void set(int k, uint64_t bytes) {
#pragma unroll
    for (int i = 0; i <= kWords; ++i) words_[k][i] = i < kWords ? bytes >> i * 32 : 0;
  }

  FN_KERNEL void fetch_words(const std::byte* start, uint32_t end, const Span& span) {
    const int skew = reinterpret_cast<uintptr_t>(start) % 4;
    start -= skew;  // stays in the allocation, which is aligned
    shift_ = skew * 8;
    // The last word may take in the next row's bytes, but none past the tensor's end.
    const int needed = span.count == 0 ? 0 : skew + span.count;
    const uint32_t after =
        static_cast<uint32_t>(reinterpret_cast<uintptr_t>(start)) + ((needed + 3) & -4);
    const bool ragged = after - end - 1 < 3 && needed % 4 != 0;
    const int limit = ragged ? needed & -4 : needed;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const int offset = span.vector(k) * kLength;
#pragma unroll
      for (int i = 0; i <= kWords; ++i) {
        const bool wanted = 4 * i < limit - offset && (i < kWords || skew != 0);
        words_[k][i] = ptx::load<uint32_t>(start + offset + 4 * i, wanted);
      }
    }
    if (!ragged) return;
    uint32_t last = 0;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (i < needed % 4)
        last |= uint32_t{__ldca(reinterpret_cast<const uint8_t*>(start) + limit + i)} << 8 * i;
    }
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
#pragma unroll
      for (int i = 0; i <= kWords; ++i) {
        if (4 * i == limit - span.vector(k) * kLength) words_[k][i] = last;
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
      set(k, bytes);
    }
  }

  uint32_t words_[kVectors][kWords + 1];
  int shift_;  // bits before a vector's first byte
};

}  // namespace fused_norm::cuda
