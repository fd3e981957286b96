// Ios for contiguous rows of one dtype, which move 16 bytes per instruction.
#pragma once

#include "cuda/io_base.cuh"
#include "plan/row_plan.h"

namespace fused_norm::cuda {

template <int kVectors>
struct Words {
  uint32_t at[kVectors * 4];

  FN_KERNEL uint4 get(int k) const {
    return {at[4 * k], at[4 * k + 1], at[4 * k + 2], at[4 * k + 3]};
  }
  FN_KERNEL void set(int k, uint4 v) {
    at[4 * k] = v.x;
    at[4 * k + 1] = v.y;
    at[4 * k + 2] = v.z;
    at[4 * k + 3] = v.w;
  }
};

template <class Derived, class T, int kVectors>
struct UniformIo : IoBase<Derived, float, kVectors, kVectorBytes / sizeof(T)> {
  using Tile = typename UniformIo::IoBase::Tile;
  static constexpr int kPerWord = Packing<T>::kPerWord;

  using UniformIo::IoBase::IoBase;

  template <class Request>
  FN_KERNEL Tile read(const Request& request) const {
    return widen(static_cast<const Derived&>(*this).stored(request));
  }
  FN_KERNEL Tile round(const Tile& tile, DType) const { return Packing<T>::round(tile); }

  FN_KERNEL Words<kVectors> add(Words<kVectors> a, const Words<kVectors>& b, DType) const {
#pragma unroll
    for (int i = 0; i < kVectors * 4; ++i) a.at[i] = Packing<T>::add(a.at[i], b.at[i]);
    return a;
  }
  FN_KERNEL Words<kVectors> multiply(const Words<kVectors>& a, float factor, DType) const {
    return pack(widen(a) * Tile(factor));
  }

  FN_KERNEL void prefetch(int slot, const Position& row) const {
    const std::byte* start = this->rows.address(slot, row, this->span.first * sizeof(T));
    const int skipped = -reinterpret_cast<uintptr_t>(start) % kVectorBytes;
    const int whole = (bytes() - skipped) & -kVectorBytes;
    if (this->span.lane == 0 && whole > 0) ptx::prefetch_to_l2(start + skipped, whole);
  }

  // Offsets are in bytes from the span's start.
  FN_KERNEL int bytes() const { return this->span.count * sizeof(T); }
  FN_KERNEL int offset(int k) const { return this->span.vector(k) * kVectorBytes; }
  FN_KERNEL int stride() const { return this->span.lanes * kVectorBytes; }
  // Of this lane's first vector.
  FN_KERNEL std::byte* address(int slot) const {
    return this->rows.address(slot, this->span.row, this->span.first * sizeof(T) + offset(0));
  }

  // The vectors that end by offset `limit`; zeros for the others.
  template <ptx::Reuse kReuse>
  FN_KERNEL Words<kVectors> load_vectors(const std::byte* mine, int limit) const {
    Words<kVectors> words;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      words.set(k, ptx::load16<kReuse>(mine + k * stride(), offset(k) + kVectorBytes <= limit));
    }
    return words;
  }

  FN_KERNEL void store_vectors(std::byte* mine, int limit, const Words<kVectors>& words) const {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      ptx::store16(mine + k * stride(), words.get(k), offset(k) + kVectorBytes <= limit);
    }
  }

  static FN_KERNEL Tile widen(const Words<kVectors>& words) {
    return Tile::generate(
        [&](int i) { return Packing<T>::unpack(words.at[i / kPerWord], i % kPerWord); });
  }

  static FN_KERNEL Words<kVectors> pack(const Tile& tile) {
    Words<kVectors> words;
#pragma unroll
    for (int i = 0; i < kVectors * 4; ++i) words.at[i] = Packing<T>::pack(&tile.at[i * kPerWord]);
    return words;
  }
};

template <class T, int kVectors>
struct AlignedIo : UniformIo<AlignedIo<T, kVectors>, T, kVectors> {
  using Tile = typename AlignedIo::UniformIo::Tile;
  static constexpr bool kWholeVectors = true;

  using AlignedIo::UniformIo::UniformIo;

  template <ptx::Reuse kReuse>
  FN_KERNEL Words<kVectors> fetch(int slot) const {
    return this->template load_vectors<kReuse>(this->address(slot), this->bytes());
  }

  FN_KERNEL Words<kVectors> stored(const Words<kVectors>& words) const { return words; }

  FN_KERNEL void write(int slot, const Tile& tile) const {
    this->store_vectors(this->address(slot), this->bytes(), this->pack(tile));
  }
};

// Rows that start or end between 16-byte boundaries. Memory is still accessed in aligned vectors,
// and neighbouring lanes pass on the bytes that belong to each other. Each lane so holds the same
// columns as in an aligned row, which is what keeps the result's bits.
template <class T, int kVectors>
struct ShiftedIo : UniformIo<ShiftedIo<T, kVectors>, T, kVectors> {
  using Tile = typename ShiftedIo::UniformIo::Tile;
  using Element = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  static constexpr int kPerWord = Packing<T>::kPerWord;

  using ShiftedIo::UniformIo::UniformIo;

  struct Raw {
    Words<kVectors> words;
    uint4 spill;  // in lane 0, the vector after the span's last
    int shift;    // bytes before the span's first column
  };

  template <ptx::Reuse kReuse>
  FN_KERNEL Raw fetch(int slot) const {
    const std::byte* mine = this->address(slot);
    const int shift = reinterpret_cast<uintptr_t>(mine) % kVectorBytes;
    mine -= shift;  // stays in the allocation, which is aligned
    const std::byte* start = mine - this->offset(0);
    const int needed = this->span.count == 0 ? 0 : shift + this->bytes();
    // The last vector may take in the next row's bytes, but none past the tensor's end.
    int limit = (needed + kVectorBytes - 1) & -kVectorBytes;
    const bool ragged = limit > needed && start + limit > this->rows.end[slot];
    if (ragged) limit -= kVectorBytes;

    Raw raw{this->template load_vectors<kReuse>(mine, limit),
            ptx::load16<kReuse>(mine + kVectors * this->stride(), this->offset(kVectors) < limit),
            shift};
    if (ragged) {
      const uint4 last = load_elements(start + limit, needed - limit);
#pragma unroll
      for (int k = 0; k < kVectors; ++k) {
        if (this->offset(k) == limit) raw.words.set(k, last);
      }
      if (this->offset(kVectors) == limit) raw.spill = last;
    }
    return raw;
  }

  FN_KERNEL Words<kVectors> stored(const Raw& raw) const {
    return drop_bytes(raw.words, raw.spill, raw.shift);
  }

  FN_KERNEL void write(int slot, const Tile& tile) const {
    std::byte* mine = this->address(slot);
    const int head = -reinterpret_cast<uintptr_t>(mine) % kVectorBytes;
    Words<kVectors> words = this->pack(tile);
    if (this->span.lane == 0) store_elements(mine, min(head, this->bytes()), words.get(0));

    words = drop_bytes(words, {}, head);
    mine += head;
    const int rest = this->bytes() - head;
    this->store_vectors(mine, rest, words);

    const int whole = rest & -kVectorBytes;
    uint4 last = words.get(0);
    bool holds_last = this->offset(0) == whole;
#pragma unroll
    for (int k = 1; k < kVectors; ++k) {
      if (this->offset(k) == whole) {
        last = words.get(k);
        holds_last = true;
      }
    }
    if (holds_last) store_elements(mine + (whole - this->offset(0)), rest - whole, last);
  }

 private:
  // The span's vectors, as they are after its first `bytes` (fewer than 16) are dropped.
  FN_KERNEL Words<kVectors> drop_bytes(Words<kVectors> words, uint4 spill, int bytes) const {
    if (!__any_sync(kAllLanes, bytes != 0)) return words;
    const Span& span = this->span;
    const uint32_t after[4] = {spill.x, spill.y, spill.z, spill.w};
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      uint32_t w[8];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        w[i] = words.at[4 * k + i];
        // The last lane's neighbour is the first lane's next vector.
        const uint32_t next = k + 1 < kVectors ? words.at[(4 * k + 4 + i) % (4 * kVectors)] : after[i];
        w[4 + i] = __shfl_sync(kAllLanes, span.lane == 0 ? next : w[i], span.lane + 1, span.lanes);
      }
#pragma unroll
      for (int i = 0; i < 6; ++i) w[i] = bytes & 8 ? w[i + 2] : w[i];
#pragma unroll
      for (int i = 0; i < 5; ++i) w[i] = bytes & 4 ? w[i + 1] : w[i];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words.at[4 * k + i] = kPerWord == 1 ? w[i] : __funnelshift_r(w[i], w[i + 1], bytes * 8);
      }
    }
    return words;
  }

  // Fewer than 16 bytes, element by element.
  static FN_KERNEL uint4 load_elements(const std::byte* start, int bytes) {
    Words<1> words{};
#pragma unroll
    for (int i = 0; i < 4 * kPerWord - 1; ++i) {
      const uint32_t element =
          i * int{sizeof(T)} < bytes ? __ldca(reinterpret_cast<const Element*>(start) + i) : 0;
      words.at[i / kPerWord] |= element << (i % kPerWord * 16);
    }
    return words.get(0);
  }

  static FN_KERNEL void store_elements(std::byte* start, int bytes, uint4 vector) {
    Words<1> words;
    words.set(0, vector);
#pragma unroll
    for (int i = 0; i < 4 * kPerWord - 1; ++i) {
      const auto element = static_cast<Element>(words.at[i / kPerWord] >> (i % kPerWord * 16));
      if (i * int{sizeof(T)} < bytes) reinterpret_cast<Element*>(start)[i] = element;
    }
  }
};

}  // namespace fused_norm::cuda
