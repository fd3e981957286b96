// Adds up a decode task's splits, and applies the bias, activation, gate and residual add.
#pragma once

#include "gemm/decode/accumulator.cuh"
#include "gemm/epilogue/activation.cuh"
#include "rows/cuda/team.cuh"

namespace fused_norm::cuda {

// A thread takes one column of a task, in every few rows.
template <class T>
class DecodeEpilogue {
 public:
  explicit FN_KERNEL DecodeEpilogue(const Decode& decode) : decode_(decode) {
    const int shift = log2_ceil(max(decode.plan.groups * kGroupColumns, kWarpSize));
    column_ = threadIdx.x & ((1 << shift) - 1);
    first_row_ = threadIdx.x >> shift;
    row_step_ = kDecodeThreads >> shift;
    ptx::compute_now(column_, first_row_, row_step_);
  }

  FN_KERNEL void begin(int task) {
    const int group = ptx::pinned(column_) / kGroupColumns;
    const auto [index, first] = decode_.gemm.template place<kGroupColumns>(
        (task * decode_.plan.groups + group) * kGroupColumns);
    const int column = first + ptx::pinned(column_) % kGroupColumns;
    const bool exists = group < decode_.plan.groups && column < decode_.gemm.layer[index].n;
    layer_ = index;
    offset_ = exists ? 2 * column : -1;
    ptx::compute_now(layer_, offset_);
  }

  // Of what `finish` will add first, so that it has arrived by then.
  FN_KERNEL void request() {
    bias_ = skips_[0] = skips_[1] = 0;
    if (!decode_.gemm.has_bias && decode_.gemm.skip.data == nullptr) return;
    const std::byte* bias = decode_.gemm.layer[layer_].bias;
    bias_ = ptx::load_element<2>(bias + offset_, offset_ >= 0 && bias != nullptr);
    skips_[0] = request_skip(first_row_);
    skips_[1] = request_skip(first_row_ + row_step_);
  }

  template <class Accumulator>
  FN_KERNEL void finish(const Accumulator& accumulator, float* sums) {
    const Linear& gemm = decode_.gemm;
    const AlignedRows result = gemm.layer[layer_].result;
#pragma unroll 1
    for (int block = 0; block < Accumulator::kBlocks && block * kSumRows < gemm.m; ++block) {
      if (block > 0) __syncthreads();
#pragma unroll
      for (int i = 0; i < Accumulator::kBlocks; ++i) {
        if (i == block) accumulator.hand_over(i, sums);
      }
      __syncthreads();
#pragma unroll 1
      for (int own = first_row_; own < min(kSumRows, gemm.m - block * kSumRows); own += row_step_) {
        const int row = block * kSumRows + own;
        float x = total(sums, own) + Packing<T>::unpack(bias_, 0);
        const float factor = __shfl_down_sync(kAllLanes, x, kGroupColumns);
        if (gemm.activation != Activation::kNone)
          visit_activation(gemm.activation, [&](auto function) { x = function(x); });
        const float pair[] = {gemm.gated ? x * factor : x + Packing<T>::unpack(skips_[0], 0), 0};
        ptx::store(result.data + row * result.step + offset_,
                   static_cast<uint16_t>(Packing<T>::pack(pair)),
                   offset_ >= 0 && result.data != nullptr);
        skips_[0] = skips_[1];
        skips_[1] = request_skip(row + 2 * row_step_);
      }
    }
  }

 private:
  FN_KERNEL uint32_t request_skip(int row) const {
    const AlignedRows& skip = decode_.gemm.skip;
    row = ptx::pinned(row);
    return ptx::load_element<2>(skip.data + row * skip.step + offset_,
                                offset_ >= 0 && skip.data != nullptr && row < decode_.gemm.m);
  }

  FN_KERNEL float total(const float* sums, int row) const {
    const int pitch = decode_.plan.sums_pitch();
    const int step = ptx::pinned(min(decode_.gemm.m, kSumRows) * pitch);
    sums += row * pitch + (offset_ >= 0 ? column_ : 0);
    float parts[kDecodeWarps];
#pragma unroll
    for (int split = 0; split < kDecodeWarps; ++split)
      parts[split] = split < decode_.plan.splits ? sums[split * step] : 0;
    return merge_pairwise<Sum, kDecodeWarps>(parts);
  }

  const Decode& decode_;
  int column_;  // within a task
  int first_row_;
  int row_step_;
  int layer_;
  int offset_;  // in bytes within the layer's rows, or -1 beyond its end
  uint32_t bias_;
  uint32_t skips_[2];
};

}  // namespace fused_norm::cuda
