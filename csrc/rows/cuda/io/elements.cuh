// The Io for unaligned rows that are so few or so narrow that realigning them would take longer
// than moving each element by itself.
#pragma once

#include "rows/cuda/io/base.cuh"

namespace fused_norm::cuda {

template <class T>
struct ElementIo : ContiguousIo<ElementIo<T>, T, 1, kMixedVectorLength> {
  using Tile = typename ElementIo::ContiguousIo::Tile;
  using Raw = cuda::Tile<uint32_t, kMixedVectorLength>;
  static constexpr Access kAccess = Access::kElements;

  using ElementIo::ContiguousIo::ContiguousIo;

  FN_KERNEL Raw fetch(int slot, ptx::Route) const { return load<sizeof(T)>(this->address(slot)); }

  FN_KERNEL Tile read(const Raw& raw) const {
    return Tile::generate([&](int i) { return Packing<T>::unpack(raw.at[i], 0); });
  }

  FN_KERNEL void write(int slot, const Tile& tile) const {
    using Element = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    constexpr int kPerWord = Packing<T>::kPerWord;
    std::byte* mine = this->address(slot);
#pragma unroll
    for (int i = 0; i < kMixedVectorLength; ++i) {
      const uint32_t word = Packing<T>::pack(&tile.at[i - i % kPerWord]);
      ptx::store(mine + i * sizeof(T), static_cast<Element>(word >> i % kPerWord * 16), exists(i));
    }
  }

  FN_KERNEL Raw request_parameter(int slot) const {
    return this->has(slot) && this->wide() ? load<4>(this->wide_address(slot))
                                           : this->request_ahead(slot);
  }
  template <class Use>
  FN_KERNEL Tile with_parameter(const Raw& raw, Use use) const {
    return use(this->wide() ? Tile::generate([&](int i) { return __uint_as_float(raw.at[i]); })
                            : read(raw));
  }

 private:
  template <int kBytes>
  FN_KERNEL Raw load(const std::byte* mine) const {
    return Raw::generate(
        [&](int i) { return ptx::load_element<kBytes>(mine + i * kBytes, exists(i)); });
  }

  FN_KERNEL bool exists(int element) const { return element < this->span.count - this->column(0); }
};

}  // namespace fused_norm::cuda
