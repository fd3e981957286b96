// The norm in the decode kernel's prologue. It adds in the order of rows/cuda/team.cuh, and so
// gives the bits of the row kernel, which takes its place for wider rows and mixed dtypes.
#pragma once

#include "gemm/decode/ring.cuh"
#include "rows/cuda/team.cuh"
#include "rows/ops/moments.h"

namespace fused_norm::cuda {

__shared__ float exchange[2][kDecodeWarps];

// A row in the registers of some neighbouring warps, as Measurement takes it.
template <class T, int kVectors>
class PrologueRow {
 public:
  using Real = float;
  static constexpr int kLength = kVectorElements;
  using Tile = cuda::Tile<float, kVectors * kLength>;
  static constexpr bool kPeelsUsualCase = false;

  // The block's teams take the rows from `first_row` on.
  FN_KERNEL PrologueRow(const Decode& decode, int first_row)
      : decode_(decode), warps_(decode.plan.team.warps) {
    team_ = warp() >> log2_ceil(warps_);
    row_ = first_row + team_;
    first_column_ = (warp() & (warps_ - 1)) * kVectors * kSpanColumns + lane_index() * kLength;
    input_ = decode.gemm.input.data + row_ * decode.gemm.input.step + 2 * first_column_;
    ptx::compute_now(team_, first_column_, input_);
  }

  FN_KERNEL void request_weight() {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) weight_[v] = request(decode_.norm.weight, v);
  }

  // Calls store(row, column, vector) with the normalised row, and with zeros beyond its end.
  template <class Store>
  FN_KERNEL void run(Store store) {
    if (row_ >= decode_.gemm.m) return;
    const NormPrologue& norm = decode_.norm;
    uint4 input[kVectors];
    uint4 bias[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      input[v] = ptx::load16(input_ + 2 * v * kSpanColumns, exists(v));
    if (kVectors == 1) bias[0] = request(norm.bias, 0);  // more would spill
    tile_ = Tile::generate([&](int i) { return read(input[i / kLength]).at[i % kLength]; });
    const Moments<float> moments =
        Measurement(*this, norm.centered, norm.inverse_width, norm.eps).take();
    const float rstd = moments.inverse_deviation();
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      Vector y = Vector::generate(
          [&](int i) { return (tile_.at[v * kLength + i] - moments.mean) * rstd; });
      if (norm.weight != nullptr) y = y * (read(weight_[v]) + Vector(norm.weight_offset));
      if (norm.bias != nullptr) y = y + read(kVectors == 1 ? bias[0] : request(norm.bias, v));
      const auto word = [&](int i) { return exists(v) ? Packing<T>::pack(y.at + 2 * i) : 0; };
      store(row_, column(v), uint4{word(0), word(1), word(2), word(3)});
    }
  }

  template <class Reduction, class Function>
  FN_KERNEL float reduce(Reduction, Function function) {
    const Tile terms = function(tile_);
    float branches[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const float own = reduce_vector<Reduction, PrologueRow>(terms, v, kLength);
      branches[v] = merge_lanes<Reduction>(exists(v) ? own : Reduction::identity, 1, kWarpSize);
    }
    const float total = merge_pairwise<Reduction, kVectors>(branches);
    if (warps_ == 1) return total;
    float* slots = exchange[turn_ ^= 1];
    if (threadIdx.x % kWarpSize == 0) slots[warp()] = total;
    __barrier_sync_count(1 + team_, warps_ * kWarpSize);
    const float other = slots[team_ * warps_ + (threadIdx.x & (warps_ - 1))];
    return merge_lanes<Reduction, kDecodeWarps>(other, 1, warps_);
  }

  static FN_KERNEL bool any(bool same_in_the_team) { return same_in_the_team; }
  FN_KERNEL void rebase(float scale, float pivot) { tile_ = tile_ * Tile(scale) - Tile(pivot); }

 private:
  using Vector = cuda::Tile<float, kLength>;

  static FN_KERNEL int warp() { return threadIdx.x / kWarpSize; }
  FN_KERNEL int column(int v) const { return first_column_ + v * kSpanColumns; }
  FN_KERNEL bool exists(int v) const { return column(v) < decode_.gemm.k; }

  FN_KERNEL uint4 request(const std::byte* row, int v) const {
    return ptx::load16(row + 2 * column(v), exists(v) && row != nullptr);
  }
  static FN_KERNEL Vector read(uint4 bits) {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    return Vector::generate([&](int i) { return Packing<T>::unpack(words[i / 2], i % 2); });
  }

  const Decode& decode_;
  int warps_;
  int team_;
  int row_;
  int first_column_;
  const std::byte* input_;
  uint4 weight_[kVectors];
  int turn_ = 0;
  Tile tile_;
};

}  // namespace fused_norm::cuda
