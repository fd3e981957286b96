// The mixed Io for one vector a thread, the shape of launches that wait on latency. There a taken
// branch costs as much as twenty instructions, so this one selects by dtype where MixedIo branches.
#pragma once

#include "rows/cuda/io/base.cuh"

namespace fused_norm::cuda {

struct MixedVectorIo : IoBase<MixedVectorIo, float, 1, kMixedVectorLength> {
  using Words = cuda::Tile<uint32_t, kLength>;
  static constexpr Access kAccess = Access::kMixed;

  // The operands are found while the previous kernel runs.
  FN_KERNEL MixedVectorIo(const Rows& rows, Features features, const Span& span)
      : IoBase(rows, features, span), left_(span.count - column(0)) {
#pragma unroll
    for (int slot = 0; slot < kFirstStatistic; ++slot) {
      if (!has(slot)) continue;
      const int64_t step = rows.column_step[slot];
      const uint32_t size = rows.dtype(slot) == DType::kFloat32 ? 4 : 2;
      mine_[slot] = rows.address(slot, span.row, (span.first + column(0)) * step);
      const auto bits = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(mine_[slot]));
      const bool whole =
          (step == size) & (((bits | span.count * size) & (kLength * size - 1)) == 0);
      flags_.set(kWhole + slot, whole);
      flags_.set(kWide + slot, size == 4);
      flags_.set(kFloat16 + slot, rows.dtype(slot) == DType::kFloat16);
    }
    flags_.bits = ptx::pinned(flags_.bits);
  }

  FN_KERNEL uintptr_t addresses() const { return flags_.bits | 1U << 31; }

  // A whole vector of half precision fills the first two words. Otherwise each element has one.
  struct Raw {
    alignas(16) Words words;
    int slot;
  };

  // This does branch: a load that is not made still waits for an earlier one into its register.
  FN_KERNEL Raw fetch(int slot, ptx::Route) const {
    const auto elements = [&]<int kBytes>() {
      return Words::generate(
          [&](int i) { return ptx::load_element<kBytes>(element(slot, i), i < left_); });
    };
    const bool wide = flags_.has(kWide + slot);
    if (!flags_.has(kWhole + slot))
      return {wide ? elements.operator()<4>() : elements.operator()<2>(), slot};
    Raw raw{Words(0), slot};
    if (wide) {
      reinterpret_cast<uint4&>(raw.words) = ptx::load16(mine_[slot], left_ > 0);
    } else {
      reinterpret_cast<uint64_t&>(raw.words) = ptx::load<uint64_t>(mine_[slot], left_ > 0);
    }
    return raw;
  }

  FN_KERNEL Tile read(const Raw& raw) const {
    const bool wide = flags_.has(kWide + raw.slot);
    const bool paired = flags_.has(kWhole + raw.slot);
    return Tile::generate([&](int i) {
      const uint32_t pair = raw.words.at[i / 2];
      const uint32_t low = paired ? pair >> i % 2 * 16 : raw.words.at[i];
      const float half = flags_.has(kFloat16 + raw.slot) ? Packing<__half>::unpack(low, 0)
                                                         : Packing<__nv_bfloat16>::unpack(low, 0);
      return wide ? __uint_as_float(raw.words.at[i]) : half;
    });
  }

  FN_KERNEL Tile round(const Tile& tile, DType dtype) const {
    const Tile float16 = Packing<__half>::round(tile);
    const Tile bfloat16 = Packing<__nv_bfloat16>::round(tile);
    return Tile::generate([&](int i) {
      const float half = dtype == DType::kFloat16 ? float16.at[i] : bfloat16.at[i];
      return dtype == DType::kFloat32 ? tile.at[i] : half;
    });
  }

  FN_KERNEL void write(int slot, const Tile& tile) const {
    const bool wide = flags_.has(kWide + slot);
    const auto words = Words::generate([&](int i) { return __float_as_uint(tile.at[i]); });
    const auto pairs = cuda::Tile<uint32_t, kLength / 2>::generate([&](int i) {
      const uint32_t float16 = Packing<__half>::pack(&tile.at[2 * i]);
      const uint32_t bfloat16 = Packing<__nv_bfloat16>::pack(&tile.at[2 * i]);
      return flags_.has(kFloat16 + slot) ? float16 : bfloat16;
    });
    if (flags_.has(kWhole + slot)) {
      ptx::store16(mine_[slot], {words.at[0], words.at[1], words.at[2], words.at[3]},
                   wide & (left_ > 0));
      ptx::store(mine_[slot], uint64_t{pairs.at[1]} << 32 | pairs.at[0], !wide & (left_ > 0));
    } else {
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        const auto half = static_cast<uint16_t>(pairs.at[i / 2] >> i % 2 * 16);
        ptx::store(element(slot, i), words.at[i], wide & (i < left_));
        ptx::store(element(slot, i), half, !wide & (i < left_));
      }
    }
  }

 private:
  // Where each set of flags starts, which has a bit for each slot.
  static constexpr int kWhole = 0;  // the vector is aligned and contiguous
  static constexpr int kWide = kFirstStatistic;
  static constexpr int kFloat16 = 2 * kFirstStatistic;

  FN_KERNEL std::byte* element(int slot, int i) const {
    return mine_[slot] + i * rows.column_step[slot];
  }

  std::byte* mine_[kFirstStatistic];
  Features flags_;
  int left_;  // columns of the span, from this lane's first
};

}  // namespace fused_norm::cuda
