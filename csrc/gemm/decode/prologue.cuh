// The norm in the decode kernel's prologue. It adds in the order of rows/cuda/team.cuh, and so
// gives the bits of the row kernel, which takes its place for larger batches.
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

  explicit FN_KERNEL PrologueRow(const Decode& decode)
      : decode_(decode), warps_(decode.plan.prologue_warps) {
    team_ = warp() >> log2_ceil(warps_);
    first_column_ =
        (warp() & (warps_ - 1)) * kVectors * kSpanColumns + threadIdx.x % kWarpSize * kLength;
  }

  // Normalises the team's rows from global into shared memory.
  FN_KERNEL void run(std::byte* rows) {
    const NormPrologue& norm = decode_.norm;
    const AlignedRows& input = decode_.gemm.input;
#pragma unroll 1
    for (int row = team_; row < decode_.gemm.m; row += kDecodeWarps >> log2_ceil(warps_)) {
      uint4 bits[3][kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        bits[0][v] = request(input.data + row * input.step, v);
        bits[1][v] = request(norm.weight, v);
        bits[2][v] = request(norm.bias, v);
      }
      tile_ = Tile::generate([&](int i) { return read(bits[0][i / kLength]).at[i % kLength]; });
      const Moments<float> moments =
          Measurement(*this, norm.centered, norm.inverse_width, norm.eps).take();
      const float rstd = moments.inverse_deviation();
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        Vector y = Vector::generate(
            [&](int i) { return (tile_.at[v * kLength + i] - moments.mean) * rstd; });
        if (norm.weight != nullptr) y = y * (read(bits[1][v]) + Vector(norm.weight_offset));
        if (norm.bias != nullptr) y = y + read(bits[2][v]);
        store(rows + row * decode_.plan.input_pitch, v, y);
      }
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
    sync_team();
    const float other = slots[team_ * warps_ + (threadIdx.x & (warps_ - 1))];
    return merge_lanes<Reduction, kDecodeWarps>(other, 1, warps_);
  }

  static FN_KERNEL bool any(bool same_in_the_team) { return same_in_the_team; }
  FN_KERNEL void rebase(float scale, float pivot) { tile_ = tile_ * Tile(scale) - Tile(pivot); }

 private:
  using Vector = cuda::Tile<float, kLength>;

  static FN_KERNEL int warp() { return threadIdx.x / kWarpSize; }
  // With a number that is not a constant, the block would reserve all barriers.
  FN_KERNEL void sync_team() const {
#pragma unroll
    for (int i = 0; i < kDecodeWarps / 2; ++i) {
      if (team_ == i) __barrier_sync_count(1 + i, warps_ * kWarpSize);
    }
  }
  FN_KERNEL int column(int v) const { return first_column_ + v * kSpanColumns; }
  FN_KERNEL bool exists(int v) const { return column(v) < decode_.gemm.k; }

  FN_KERNEL uint4 request(const std::byte* row, int v) const {
    return ptx::load16(row + 2 * column(v), exists(v) && row != nullptr);
  }
  static FN_KERNEL Vector read(uint4 bits) {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    return Vector::generate([&](int i) { return Packing<T>::unpack(words[i / 2], i % 2); });
  }

  // The last slab is filled up with zeros.
  FN_KERNEL void store(std::byte* row, int v, const Vector& y) const {
    const auto word = [&](int i) { return exists(v) ? Packing<T>::pack(y.at + 2 * i) : 0; };
    if (column(v) < decode_.plan.slabs * decode_.plan.slab_depth())
      *reinterpret_cast<uint4*>(row + 2 * column(v)) = {word(0), word(1), word(2), word(3)};
  }

  const Decode& decode_;
  int warps_;
  int team_;
  int first_column_;
  int turn_ = 0;
  Tile tile_;
};

}  // namespace fused_norm::cuda
