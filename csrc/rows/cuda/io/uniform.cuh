// Contiguous rows of one dtype, moved 16 bytes per instruction, and the Io for aligned ones.
#pragma once

#include "rows/cuda/io/base.cuh"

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
struct UniformIo : ContiguousIo<Derived, T, kVectors, kVectorBytes / sizeof(T)> {
  using Tile = typename UniformIo::ContiguousIo::Tile;
  static constexpr int kPerWord = Packing<T>::kPerWord;

  using UniformIo::ContiguousIo::ContiguousIo;
  using UniformIo::ContiguousIo::offset;

  template <class Request>
  FN_KERNEL Tile read(const Request& request) const {
    return widen(static_cast<const Derived&>(*this).stored(request));
  }

  FN_KERNEL Words<kVectors> add(Words<kVectors> a, const Words<kVectors>& b, DType) const {
#pragma unroll
    for (int i = 0; i < kVectors * 4; ++i) a.at[i] = Packing<T>::add(a.at[i], b.at[i]);
    return a;
  }
  FN_KERNEL Words<kVectors> multiply(const Words<kVectors>& a, const Tile& b, DType) const {
    return pack(widen(a) * b);
  }

  // In bytes, between a lane's vectors.
  FN_KERNEL int stride() const { return this->span.lanes * kVectorBytes; }

  FN_KERNEL void expect(int slot) const {
    if constexpr (kVectors > 1) {
      const std::byte* mine = this->address(slot);
#pragma unroll
      for (int k = 0; k < kVectors; ++k) {
        if (offset(k) < this->bytes()) ptx::prefetch_to_l2(mine + k * stride());
      }
    }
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
  static constexpr Access kAccess = Access::kAligned;
  static constexpr bool kWholeVectors = true;

  using AlignedIo::UniformIo::UniformIo;
  using AlignedIo::UniformIo::wide;

  FN_KERNEL Words<kVectors> fetch(int slot, ptx::Route route) const {
    return this->load_vectors(this->address(slot), this->bytes(), route);
  }

  FN_KERNEL Words<kVectors> stored(const Words<kVectors>& words) const { return words; }

  FN_KERNEL void write(int slot, const Tile& tile) const {
    this->store_vectors(this->address(slot), this->bytes(), this->pack(tile));
  }

  FN_KERNEL auto request_parameter(int slot) const {
    if constexpr (kVectors > 1) {
      return slot;
    } else {
      Words<2> words;
      if (this->has(slot)) {
        words.set(0, wide() ? wide_vector(slot, 0) : fetch(slot, ptx::Route::kCached).get(0));
        if (wide()) words.set(1, wide_vector(slot, 1));
      }
      return words;
    }
  }
  template <class Request, class Use>
  FN_KERNEL Tile with_parameter(const Request& request, Use use) const {
    Words<2 * kVectors> words;
    if constexpr (kVectors == 1) {
      words = request;
      if (!wide()) return use(this->widen({words.at[0], words.at[1], words.at[2], words.at[3]}));
    } else {
      if (!wide()) return use(this->widen(fetch(request, ptx::Route::kCached)));
#pragma unroll
      for (int i = 0; i < 2 * kVectors; ++i) words.set(i, wide_vector(request, i));
    }
    return use(Tile::generate([&](int i) { return __uint_as_float(words.at[i]); }));
  }

 private:
  // Two of them hold the columns of one vector of T.
  FN_KERNEL uint4 wide_vector(int slot, int i) const {
    return ptx::load16(this->wide_address(slot) + i / 2 * 2 * this->stride() + i % 2 * kVectorBytes,
                       this->offset(i / 2) < this->bytes());
  }
};

}  // namespace fused_norm::cuda
