// Ios that learn each operand's dtype and column stride at run time.
#pragma once

#include "rows/cuda/io/base.cuh"

namespace fused_norm::cuda {

// Vectors of four elements, of 8 or 16 bytes. An operand whose span is not made of aligned
// vectors moves element by element.
template <int kVectors>
struct MixedIo : IoBase<MixedIo<kVectors>, float, kVectors, kMixedVectorLength> {
  using Tile = typename MixedIo::IoBase::Tile;
  static constexpr Access kAccess = Access::kMixed;
  static constexpr int kLength = kMixedVectorLength;

  using MixedIo::IoBase::IoBase;

  struct Raw {
    alignas(16) uint32_t words[kVectors][kLength];  // half-precision vectors fill the first two
    int slot;
    bool apart;  // each element has a word still: to pair them sooner would be to wait for them
  };

  FN_KERNEL Raw fetch(int slot, ptx::Route) const {
    Raw raw{{}, slot, false};
    if (this->rows.dtype(slot) == DType::kFloat32) {
      fetch_as<uint32_t>(slot, raw);
    } else {
      fetch_as<uint16_t>(slot, raw);
    }
    return raw;
  }

  FN_KERNEL Tile read(Raw raw) const {
    if (raw.apart) {
#pragma unroll
      for (uint32_t* w : raw.words) {
        w[0] = __byte_perm(w[0], w[1], 0x5410);
        w[1] = __byte_perm(w[2], w[3], 0x5410);
      }
    }
    Tile tile;
    visit_narrow(this->rows.dtype(raw.slot), [&]<class T>(T) {
      constexpr int kPerWord = Packing<T>::kPerWord;
      tile = Tile::generate([&](int i) {
        return Packing<T>::unpack(raw.words[i / kLength][i % kLength / kPerWord], i % kPerWord);
      });
    });
    return tile;
  }

  FN_KERNEL Tile round(Tile tile, DType dtype) const {
    visit_narrow(dtype, [&]<class T>(T) { tile = Packing<T>::round(tile); });
    return tile;
  }

  FN_KERNEL void write(int slot, const Tile& tile) const {
    Raw raw;
    visit_narrow(this->rows.dtype(slot), [&]<class T>(T) {
      constexpr int kPerWord = Packing<T>::kPerWord;
#pragma unroll
      for (int i = 0; i < kVectors * kLength; i += kPerWord) {
        raw.words[i / kLength][i % kLength / kPerWord] = Packing<T>::pack(&tile.at[i]);
      }
    });
    if (this->rows.dtype(slot) == DType::kFloat32) {
      write_as<uint32_t>(slot, raw);
    } else if (!write_in_pairs(slot, raw)) {
      write_as<uint16_t>(slot, raw);
    }
  }

 private:
  // Calls whole(k, address, exists) for each vector or, failing alignment,
  // single(k, i, address, exists) for each element.
  template <class Element, class Whole, class Single>
  FN_KERNEL void for_each_piece(int slot, Whole whole, Single single) const {
    const Span& span = this->span;
    const int64_t step = this->rows.column_step[slot];
    std::byte* start = this->rows.address(slot, span.row, span.first * step);
    constexpr int kBytes = kLength * sizeof(Element);
    if (step == sizeof(Element) && reinterpret_cast<uintptr_t>(start) % kBytes == 0 &&
        span.count % kLength == 0) {
#pragma unroll
      for (int k = 0; k < kVectors; ++k) {
        whole(k, start + span.vector(k) * kBytes, span.vector(k) * kLength < span.count);
      }
    } else {
      const int first = ptx::pinned(span.vector(0)) * kLength;
      const int64_t to_next_vector = (span.lanes - 1) * kLength * step;
      std::byte* address = start + first * step;
#pragma unroll
      for (int k = 0; k < kVectors; ++k, address += to_next_vector) {
        const int left = span.count - first - k * span.lanes * kLength;
#pragma unroll
        for (int i = 0; i < kLength; ++i, address += step) single(k, i, address, i < left);
      }
    }
  }

  template <class Element>
  FN_KERNEL void fetch_as(int slot, Raw& raw) const {
    for_each_piece<Element>(
        slot,
        [&](int k, const std::byte* address, bool exists) {
          if constexpr (sizeof(Element) == 4) {
            reinterpret_cast<uint4&>(raw.words[k]) = ptx::load16(address, exists);
          } else {
            const auto words = ptx::load<uint64_t>(address, exists);
            raw.words[k][0] = static_cast<uint32_t>(words);
            raw.words[k][1] = static_cast<uint32_t>(words >> 32);
          }
        },
        [&](int k, int i, const std::byte* address, bool exists) {
          raw.words[k][i] = ptx::load_element<sizeof(Element)>(address, exists);
          raw.apart = sizeof(Element) == 2;
        });
  }

  // The half-precision vectors of a lone lane are neighbours, and no other lane fills their
  // sectors.
  FN_KERNEL bool write_in_pairs(int slot, const Raw& raw) const {
    const Span& span = this->span;
    if (!span.one_lane || this->rows.column_step[slot] != 2) return false;
    std::byte* start = this->rows.address(slot, span.row, span.first * 2);
    if ((reinterpret_cast<uintptr_t>(start) | span.count * 2) % kVectorBytes != 0) return false;
#pragma unroll
    for (int k = 0; k + 1 < kVectors; k += 2) {
      const auto& w = raw.words;
      ptx::store16(start + k * kLength * 2, {w[k][0], w[k][1], w[k + 1][0], w[k + 1][1]},
                   k * kLength < span.count);
    }
    return true;
  }

  template <class Element>
  FN_KERNEL void write_as(int slot, const Raw& raw) const {
    constexpr int kPerWord = 4 / sizeof(Element);
    for_each_piece<Element>(
        slot,
        [&](int k, std::byte* address, bool exists) {
          const uint32_t* w = raw.words[k];
          if constexpr (kPerWord == 1) {
            ptx::store16(address, {w[0], w[1], w[2], w[3]}, exists);
          } else {
            ptx::store(address, uint64_t{w[1]} << 32 | w[0], exists);
          }
        },
        [&](int k, int i, std::byte* address, bool exists) {
          const uint32_t word = raw.words[k][i / kPerWord] >> (i % kPerWord * 16);
          ptx::store(address, static_cast<Element>(word), exists);
        });
  }
};

// float64 arithmetic, element by element. Narrowing goes through float32, as PyTorch's does.
struct DoubleIo : IoBase<DoubleIo, double, 1, kMixedVectorLength> {
  static constexpr Access kAccess = Access::kDouble;

  using IoBase::IoBase;

  FN_KERNEL Tile fetch(int slot, ptx::Route) const {
    Tile tile(0);
    for_each_element(slot, [&](int i, const auto* element) {
      tile.at[i] = static_cast<Wide<decltype(*element)>>(*element);
    });
    return tile;
  }

  FN_KERNEL Tile read(const Tile& tile) const { return tile; }

  FN_KERNEL Tile round(Tile tile, DType dtype) const {
    visit(dtype, [&]<class T>(T) {
      tile = Tile::generate(
          [&](int i) { return static_cast<Wide<T>>(T(static_cast<Wide<T>>(tile.at[i]))); });
    });
    return tile;
  }

  FN_KERNEL void write(int slot, const Tile& tile) const {
    for_each_element(
        slot, [&]<class T>(int i, T* element) { *element = T(static_cast<Wide<T>>(tile.at[i])); });
  }

 private:
  template <class T>
  using Wide = std::conditional_t<sizeof(T) == sizeof(double), double, float>;

  template <class Function>
  static FN_KERNEL void visit(DType dtype, Function function) {
    if (dtype == DType::kFloat64) {
      function(double{});
    } else {
      visit_narrow(dtype, function);
    }
  }

  template <class Function>
  FN_KERNEL void for_each_element(int slot, Function function) const {
    const int64_t step = rows.column_step[slot];
    const int first = ptx::pinned(column(0));
    std::byte* start = rows.address(slot, span.row, (span.first + first) * step);
    visit(rows.dtype(slot), [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        if (i < span.count - first) function(i, reinterpret_cast<T*>(start + i * step));
      }
    });
  }
};

}  // namespace fused_norm::cuda
