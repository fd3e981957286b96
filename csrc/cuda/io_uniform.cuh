// Contiguous rows of one dtype, moved 16 bytes per instruction, and the Io for aligned ones.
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
  static constexpr int kElementSize = sizeof(T);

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
  FN_KERNEL Words<kVectors> multiply(const Words<kVectors>& a, const Tile& b, DType) const {
    return pack(widen(a) * b);
  }

  // Offsets are in bytes from the span's start.
  FN_KERNEL int bytes() const {
    return this->span.count * sizeof(T);
  }
  FN_KERNEL int offset(int k) const {
    return this->span.vector(k) * kVectorBytes;
  }
  FN_KERNEL int stride() const {
    return this->span.lanes * kVectorBytes;
  }
  // Of this lane's first vector.
  FN_KERNEL std::byte* address(int slot) const {
    return this->rows.address(slot, this->span.row, this->span.first * sizeof(T) + offset(0));
  }

  // Something that is not zero and depends on every address, to have them computed early.
  FN_KERNEL uintptr_t addresses() const {
    uintptr_t all = 0;
#pragma unroll
    for (int slot = 0; slot < kFirstStatistic; ++slot) {
      if (this->has(slot)) all |= reinterpret_cast<uintptr_t>(address(slot));
    }
    return all;
  }

  // The vectors that end by offset `limit`; zeros for the others.
  FN_KERNEL Words<kVectors> load_vectors(const std::byte* mine, int limit,
                                         ptx::Route route = ptx::Route::kCached) const {
    Words<kVectors> words;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      words.set(k, ptx::load16(mine + k * stride(), offset(k) + kVectorBytes <= limit, route));
    }
    return words;
  }

  FN_KERNEL void store_vectors(std::byte* mine, int limit, const Words<kVectors>& words) const {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      ptx::store16(mine + k * stride(), words.get(k), offset(k) + kVectorBytes <= limit,
                   this->span.route);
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

  FN_KERNEL Words<kVectors> fetch(int slot, ptx::Route route) const {
    return this->load_vectors(this->address(slot), this->bytes(), route);
  }

  FN_KERNEL Words<kVectors> stored(const Words<kVectors>& words) const { return words; }

  FN_KERNEL void write(int slot, const Tile& tile) const {
    this->store_vectors(this->address(slot), this->bytes(), this->pack(tile));
  }
};

}  // namespace fused_norm::cuda
