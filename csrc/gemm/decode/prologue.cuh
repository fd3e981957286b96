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

  explicit FN_KERNEL PrologueRow(int width)
      : width_(width), warps_(prologue_warps(width, kVectors)) {}

  FN_KERNEL int team() const { return warp() >> log2_ceil(warps_); }
  FN_KERNEL int teams() const { return kDecodeWarps >> log2_ceil(warps_); }

  FN_KERNEL void load(const std::byte* row) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Vector values = read(row, v);
#pragma unroll
      for (int i = 0; i < kLength; ++i) tile_.at[v * kLength + i] = values.at[i];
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
    const float other = slots[team() * warps_ + (threadIdx.x & (warps_ - 1))];
    return merge_lanes<Reduction, kDecodeWarps>(other, 1, warps_);
  }

  static FN_KERNEL bool any(bool same_in_the_team) { return same_in_the_team; }
  FN_KERNEL void rebase(float scale, float pivot) { tile_ = tile_ * Tile(scale) - Tile(pivot); }

  // `weight` and `bias` are the norm's, in shared memory.
  FN_KERNEL void store(std::byte* row, const Moments<float>& moments, const NormPrologue& norm,
                       const std::byte* weight, const std::byte* bias) const {
    const float rstd = moments.inverse_deviation();
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      Vector y = Vector::generate(
          [&](int i) { return (tile_.at[v * kLength + i] - moments.mean) * rstd; });
      if (norm.weight != nullptr) y = y * (read(weight, v) + Vector(norm.weight_offset));
      if (norm.bias != nullptr) y = y + read(bias, v);
      const auto word = [&](int i) { return Packing<T>::pack(y.at + 2 * i); };
      if (exists(v))
        *reinterpret_cast<uint4*>(row + 2 * column(v)) = {word(0), word(1), word(2), word(3)};
    }
  }

 private:
  using Vector = cuda::Tile<float, kLength>;

  static FN_KERNEL int warp() { return threadIdx.x / kWarpSize; }
  // With a number that is not a constant, the block would reserve all barriers.
  FN_KERNEL void sync_team() const {
#pragma unroll
    for (int i = 0; i < kDecodeWarps / 2; ++i) {
      if (team() == i) __barrier_sync_count(1 + i, warps_ * kWarpSize);
    }
  }
  FN_KERNEL int column(int v) const {
    return ((warp() & (warps_ - 1)) * kVectors + v) * kSpanColumns +
           threadIdx.x % kWarpSize * kLength;
  }
  FN_KERNEL bool exists(int v) const { return column(v) < width_; }

  FN_KERNEL Vector read(const std::byte* row, int v) const {
    const uint4 bits = exists(v) ? *reinterpret_cast<const uint4*>(row + 2 * column(v)) : uint4{};
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    return Vector::generate([&](int i) { return Packing<T>::unpack(words[i / 2], i % 2); });
  }

  int width_;
  int warps_;
  int turn_ = 0;
  Tile tile_;
};

// Shared memory holds the input's rows, and then the norm's weight and bias.
template <class T>
class Prologue {
 public:
  FN_KERNEL Prologue(const Decode& decode, std::byte* shared)
      : decode_(decode), rows_(shared + decode.plan.input_offset) {}

  template <bool kHint = false>
  FN_KERNEL void load_parameters() const {
    const NormPrologue& norm = decode_.norm;
    if (!norm.present) return;
    copy_rows<2, kHint>(ptx::shared_address(row(decode_.gemm.m)), decode_.plan.input_pitch, 2,
                        decode_.gemm.k, decode_.gemm.k,
                        [&](int index, int) { return index == 0 ? norm.weight : norm.bias; });
  }

  FN_KERNEL void load_input() const {
    if (!decode_.norm.present) return;
    const Linear& gemm = decode_.gemm;
    copy_rows<kMaxDecodeRows>(ptx::shared_address(rows_), decode_.plan.input_pitch, gemm.m,
                              ceil_div(gemm.k, kStep) * kStep, gemm.k, [&](int index, int) {
                                return gemm.input.data + index * gemm.input.step;
                              });
  }

  // In place, once the copies have arrived. The whole chain waits for this, so a small input is
  // spread over as many warps as can be.
  FN_KERNEL void normalize() const {
    const bool spread = decode_.gemm.m * prologue_warps(decode_.gemm.k, 1) <= kDecodeWarps;
    spread ? normalize<1>() : normalize<kPrologueVectors>();
  }

 private:
  template <int kVectors>
  FN_KERNEL void normalize() const {
    const NormPrologue& norm = decode_.norm;
    const int m = decode_.gemm.m;
    PrologueRow<T, kVectors> registers(decode_.gemm.k);
#pragma unroll 1
    for (int index = registers.team(); index < m; index += registers.teams()) {
      registers.load(row(index));
      const Moments<float> moments =
          Measurement(registers, norm.centered, norm.inverse_width, norm.eps).take();
      registers.store(row(index), moments, norm, row(m), row(m + 1));
    }
  }

  FN_KERNEL std::byte* row(int index) const { return rows_ + index * decode_.plan.input_pitch; }

  const Decode& decode_;
  std::byte* rows_;
};

}  // namespace fused_norm::cuda
