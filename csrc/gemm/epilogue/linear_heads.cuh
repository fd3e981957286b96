// Linear layers whose results are attention heads, with QK-norm and RoPE. Heads have 64 to 256
// columns, which all turn and pair by halves, so a thread holds both of each pair.
#pragma once

#include "gemm/epilogue/linear.cuh"
#include "rows/ops/moments.h"

namespace fused_norm::cuda {

template <int kColumns, class T>
class LinearHeads : public LinearEpilogue<LinearHeads<kColumns, T>, kColumns, T> {
  using Base = LinearEpilogue<LinearHeads, kColumns, T>;
  using Base::arguments_;
  using Base::held_;
  using Base::kBoxes;
  using Base::step_;
  using Base::tile_;
  using typename Base::Part;
  using Heads = AttentionHeads;
  static constexpr int kTablePairs = kColumns / 8;  // a thread's, for the widest head

 public:
  static constexpr int kSteps = kBoxes + 1;
  using Base::Base;

  FN_KERNEL void start(const auto&) { step_ = kBoxes; }

  template <class Ring>
  FN_KERNEL void take_tile(Ring&, int tile_first, int) {
    this->add_bias();
    if (arguments_.heads.size == kBox) {
      finish<1>();
    } else if (kBoxes == 2 || arguments_.heads.size == 2 * kBox) {
      finish<2>();
    } else {
      finish<kBoxes>();
    }
    this->hold_tile(tile_first);
  }

  // A box of the last tile goes out. Then its registers take this tile's tables.
  FN_KERNEL void step() {
    const int box = step_++;
    if (box == kBoxes) return request();
    const auto [layer, column] = arguments_.gemm.place(this->held_column_ + box * kBox);
    this->write([&](int i) { return this->held_pair(box, i); }, layer, column);
  }

 private:
  // What Measurement needs of a Row.
  template <int kCount>
  struct Head {
    using Real = float;
    using Tile = float;
    static constexpr bool kPeelsUsualCase = false;

    template <class Reduction, class Function>
    FN_KERNEL float reduce(Reduction, Function function) const {
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i % 4] = Reduction::add(sums[i % 4], function(at(i)));
      return Part::template across_lanes<Sum>(merge_pairwise<Sum, 4>(sums));
    }
    static FN_KERNEL bool any(bool condition) { return __any_sync(kAllLanes, condition); }
    FN_KERNEL void rebase(float scale, float) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) at(i) *= scale;
    }
    FN_KERNEL float& at(int i) const { return values[i / 2 * 4 + i % 2]; }

    float* values;
  };

  FN_KERNEL void request() {
    const Heads& heads = arguments_.heads;
    const Rows& rows = heads.layer[0].rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Position position = rows.locate(tile_.row(half));
      const int pairs = tile_.row(half) < arguments_.gemm.m ? heads.layer[0].pairs : 0;
#pragma unroll
      for (int table = 0; table < 2; ++table) {
        const std::byte* start =
            rows.address(Heads::kCos + table, position, 2 * Part::first_column(0));
#pragma unroll
        for (int i = 0; i < kTablePairs / 2; ++i) {
          held_[kTablePairs * table + 2 * i + half] =
              ptx::load<uint32_t>(start + 16 * i, 8 * i < pairs);
        }
      }
    }
    turning_ = normalizing_ = 0;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const auto [index, column] = arguments_.gemm.place(this->first_column_ + box * kBox);
      const std::byte* weight = heads.layer[index].rows.operand[Heads::kWeight].data;
      weights_[box] = {weight, heads.size, column & (heads.size - 1)};
      turning_ |= (heads.layer[index].pairs > 0) << box;
      normalizing_ |= (weight != nullptr) << box;
    }
  }

  template <int kHeadBoxes>
  FN_KERNEL void finish() {
    constexpr int kCount = kHeadBoxes * Part::kPerBox;  // of a head's two rows
#pragma unroll
    for (int box = 0; box < kBoxes; box += kHeadBoxes) {
      float* x = tile_.values + box * Part::kPerBox;
      if (normalizing_ >> box & 1) normalize<kCount>(x, weights_ + box);
      if (!(turning_ >> box & 1)) continue;
#pragma unroll
      for (int e = 0; e < kCount / 2; ++e) {
        const float cos = Packing<T>::unpack(held_[e / 2], e % 2);
        const float sin = Packing<T>::unpack(held_[kTablePairs + e / 2], e % 2);
        const float first = x[e];
        const float second = x[e + kCount / 2];
        x[e] = fmaf(first, cos, -second * sin);
        x[e + kCount / 2] = fmaf(second, cos, first * sin);
      }
    }
  }

  template <int kCount>
  FN_KERNEL void normalize(float* x, const BoxVector<T>* weights) const {
    const Heads& heads = arguments_.heads;
    float rstd[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Head<kCount / 2> head{x + 2 * half};
      rstd[half] =
          Measurement(head, false, heads.inverse_size, heads.eps).take().inverse_deviation();
    }
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const auto weight = weights[i / 8].at(i % 8, heads.weight_offset);
#pragma unroll
      for (int j = 0; j < 4; ++j) x[4 * i + j] = x[4 * i + j] * rstd[j / 2] * weight.at[j % 2];
    }
  }

  BoxVector<T> weights_[kBoxes];
  uint32_t turning_ = 0;  // a bit for each box
  uint32_t normalizing_ = 0;
};

}  // namespace fused_norm::cuda
