// QK-norm and RoPE of the 16 columns of a head that one lane holds. The arithmetic is that of the
// row kernel's Norm and Rotate, and so are the bits if the number of pairs is a power of two.
#pragma once

#include "gemm/attention_heads.h"
#include "rows/cuda/team.cuh"
#include "rows/ops/moments.h"

namespace fused_norm::cuda {

// Without kWide, no table or weight is float32.
template <class T, bool kWide>
class HeadLane {
  static constexpr int kLength = AttentionHeads::kLaneColumns / 2;  // of a vector
  using Heads = AttentionHeads;
  using Values = Tile<float, kLength>;

 public:
  // Two vectors of a table or a weight. `high` has the rest of those in float32.
  struct Parameters {
    uint4 low[2];
    uint4 high[2];
  };

  // `index` is the lane's among those of its head.
  FN_KERNEL HeadLane(const Heads& heads, const Heads::Layer& layer, int index)
      : heads_(heads), rows_(layer.rows), index_(index), turning_(layer.pairs / kLength) {}

  // Which of the head's vectors are the lane's two: partners by halves, or else neighbours.
  FN_KERNEL int vector(int i) const {
    return index_ < distance() ? index_ + i * distance() : 2 * index_ + i;
  }

  FN_KERNEL Parameters request_tables(const Position& position, bool exists) const {
    Parameters tables;
    request(tables, 0, Heads::kCos, rows_.address(Heads::kCos, position), index_,
            exists && turns());
    request(tables, 1, Heads::kSin, rows_.address(Heads::kSin, position), index_,
            exists && turns());
    return tables;
  }

  FN_KERNEL Parameters request_weights() const {
    Parameters weights;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      request(weights, i, Heads::kWeight, rows_.operand[Heads::kWeight].data, vector(i),
              rows_.features.has(Heads::kWeight));
    }
    return weights;
  }

  // All of a warp's lanes call it together.
  FN_KERNEL void finish(uint4 (&vectors)[2], const Parameters& tables,
                        const Parameters& weights) const {
    if (__any_sync(kAllLanes, normalizes())) normalize(vectors, weights);
    if (turns()) turn(vectors, tables);
  }

 private:
  // What Measurement needs of a Row.
  struct Head {
    using Real = float;
    using Tile = float;
    static constexpr bool kPeelsUsualCase = false;

    // In the order of team.cuh. Partners lie `distance` apart, so they meet at that level.
    template <class Reduction, class Function>
    FN_KERNEL float reduce(Reduction, Function function) const {
      float leaves[2][2] = {};
#pragma unroll
      for (int i = 0; i < 2 * kLength; ++i) {
        float& leaf = leaves[i / kLength][i % kLength / kLeafLength];
        leaf = Reduction::add(leaf, function(values[i / kLength].at[i % kLength]));
      }
      float first = leaves[0][0] + leaves[0][1];
      float second = leaves[1][0] + leaves[1][1];
#pragma unroll 1
      for (int bit = 1; bit < lanes; bit *= 2) {
        if (bit >= distance) {
          first += second;
          second = 0;
        }
        first += __shfl_xor_sync(kAllLanes, first, bit);
        second += __shfl_xor_sync(kAllLanes, second, bit);
      }
      return first + second;
    }
    static FN_KERNEL bool any(bool condition) { return __any_sync(kAllLanes, condition); }
    FN_KERNEL void rebase(float scale, float) {
      values[0] = values[0] * Values(scale);
      values[1] = values[1] * Values(scale);
    }

    Values values[2];
    int lanes;
    int distance;
  };

  FN_KERNEL int lanes() const { return heads_.size / Heads::kLaneColumns; }
  FN_KERNEL bool turns() const { return index_ < turning_; }
  FN_KERNEL bool normalizes() const { return rows_.features.has(Heads::kNormalizes); }
  FN_KERNEL bool is_wide(int slot) const { return kWide && rows_.dtype(slot) == DType::kFloat32; }

  // Heads that do not turn go by halves too, so that neighbouring lanes move adjacent vectors.
  FN_KERNEL int distance() const {
    return turning_ == 0 ? lanes() : (heads_.interleaved ? 0 : turning_);
  }

  FN_KERNEL void request(Parameters& target, int i, int slot, const std::byte* start, int vector,
                         bool wanted) const {
    start += vector * (is_wide(slot) ? 2 * kVectorBytes : kVectorBytes);
    target.low[i] = ptx::load16(start, wanted);
    if (kWide) target.high[i] = ptx::load16(start + kVectorBytes, wanted && is_wide(slot));
  }

  static FN_KERNEL Values unpack(const uint4& v) {
    const uint32_t words[] = {v.x, v.y, v.z, v.w};
    return Values::generate([&](int i) { return Packing<T>::unpack(words[i / 2], i % 2); });
  }

  static FN_KERNEL uint4 pack(const Values& v) {
    return {Packing<T>::pack(v.at), Packing<T>::pack(v.at + 2), Packing<T>::pack(v.at + 4),
            Packing<T>::pack(v.at + 6)};
  }

  FN_KERNEL Values read(const Parameters& source, int i, int slot) const {
    if (!is_wide(slot)) return unpack(source.low[i]);
    const uint4 a = source.low[i];
    const uint4 b = source.high[i];
    const uint32_t words[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    return Values::generate([&](int j) { return __uint_as_float(words[j]); });
  }

  FN_KERNEL void normalize(uint4 (&vectors)[2], const Parameters& weights) const {
    Head head{
        {unpack(vectors[0]), unpack(vectors[1])}, lanes(), index_ < distance() ? distance() : 0};
    const float rstd =
        Measurement(head, false, heads_.inverse_size, heads_.eps).take().inverse_deviation();
    if (!normalizes()) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Values y = head.values[i] * Values(rstd);
      if (heads_.rounds_before_weight) y = Packing<T>::round(y);
      vectors[i] = pack(y * (read(weights, i, Heads::kWeight) + Values(heads_.weight_offset)));
    }
  }

  FN_KERNEL void turn(uint4 (&vectors)[2], const Parameters& tables) const {
    if (heads_.interleaved) separate(vectors);
    const Values x = unpack(vectors[0]);
    const Values y = unpack(vectors[1]);
    const Values cos = read(tables, 0, Heads::kCos);
    const Values sin = read(tables, 1, Heads::kSin);
    vectors[0] = pack(x * cos - y * sin);
    vectors[1] = pack(y * cos + x * sin);
    if (heads_.interleaved) interleave(vectors);
  }

  static FN_KERNEL uint32_t lows(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x5410); }
  static FN_KERNEL uint32_t highs(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x7632); }

  // The even columns go to the first vector, and the odd ones to the second.
  static FN_KERNEL void separate(uint4 (&vectors)[2]) {
    const auto [a, b] = vectors;
    vectors[0] = {lows(a.x, a.y), lows(a.z, a.w), lows(b.x, b.y), lows(b.z, b.w)};
    vectors[1] = {highs(a.x, a.y), highs(a.z, a.w), highs(b.x, b.y), highs(b.z, b.w)};
  }

  static FN_KERNEL void interleave(uint4 (&vectors)[2]) {
    const auto [a, b] = vectors;
    vectors[0] = {lows(a.x, b.x), highs(a.x, b.x), lows(a.y, b.y), highs(a.y, b.y)};
    vectors[1] = {lows(a.z, b.z), highs(a.z, b.z), lows(a.w, b.w), highs(a.w, b.w)};
  }

  const Heads& heads_;
  const Rows& rows_;
  int index_;
  int turning_;  // lanes of the head
};

}  // namespace fused_norm::cuda
