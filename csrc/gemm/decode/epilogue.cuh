// Adds up the splits of a block's columns, and applies the bias, activation, gate and residual add.
#pragma once

#include "gemm/decode/accumulator.cuh"
#include "gemm/epilogue/activation.cuh"
#include "rows/cuda/team.cuh"

namespace fused_norm::cuda {

// A thread takes one column, in every few rows, and kBatch of those at a time.
template <class T, int kBatch>
class DecodeEpilogue {
 public:
  explicit FN_KERNEL DecodeEpilogue(const Decode& decode) : decode_(decode) {
    const Linear& gemm = decode.gemm;
    const int bits = decode.plan.column_bits;
    const int own = threadIdx.x & ((1 << bits) - 1);
    const auto [index, column] = decode.place((blockIdx.x << bits) + own);
    const Linear::Layer& layer = gemm.layer[index];
    const bool exists = column < layer.n;
    const auto element = [&](auto* rows, int64_t step) {
      return exists && rows != nullptr
                 ? rows + (first_row_of_block(decode) + first_row()) * step + 2 * column
                 : nullptr;
    };
    result_ = element(layer.result.data, layer.result.step);
    bias_ = element(layer.bias, 0);
    skip_ = element(gemm.skip.data, gemm.skip.step);
    result_step_ = static_cast<int>(layer.result.step);
    sums_ = first_row() * decode.plan.sums_pitch() + own;
    ptx::compute_now(result_, bias_, skip_, result_step_, sums_);
  }

  // Of what `finish` will add first, so that it has arrived by then.
  FN_KERNEL void request() {
    bias_bits_ = ptx::load_element<2>(bias_, bias_ != nullptr);
    request_skips(0);
  }

  FN_KERNEL void finish(const float* sums) {
    const Linear& gemm = decode_.gemm;
    // All of a warp's lanes make the same turns.
    const int warp_rows =
        rows_of_block(decode_) - (threadIdx.x / kWarpSize * kWarpSize >> decode_.plan.column_bits);
#pragma unroll 1
    for (int first = 0; first < warp_rows; first += kBatch * row_step()) {
      float x[kBatch];
      float other[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        x[i] = total(sums, first + i * row_step()) + Packing<T>::unpack(bias_bits_, 0);
        other[i] = gemm.gated ? __shfl_down_sync(kAllLanes, x[i], decode_.gate_run())
                              : Packing<T>::unpack(skip_bits_[i], 0);
      }
      if (first + kBatch * row_step() < warp_rows) request_skips(first + kBatch * row_step());
      visit_activation(gemm.activation, [&](auto function) {
#pragma unroll
        for (float& each : x) each = function(each);
      });
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * row_step();
        const float pair[] = {gemm.gated ? x[i] * other[i] : x[i] + other[i], 0};
        ptx::store(result_ + int64_t{row} * result_step_,
                   static_cast<uint16_t>(Packing<T>::pack(pair)), result_ != nullptr && has(row));
      }
    }
  }

 private:
  FN_KERNEL int first_row() const { return threadIdx.x >> decode_.plan.column_bits; }
  FN_KERNEL int row_step() const { return decode_.plan.threads() >> decode_.plan.column_bits; }
  // Below, rows count from the thread's first.
  FN_KERNEL bool has(int row) const { return first_row() + row < rows_of_block(decode_); }

  FN_KERNEL void request_skips(int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * row_step();
      skip_bits_[i] =
          ptx::load_element<2>(skip_ + row * decode_.gemm.skip.step, skip_ != nullptr && has(row));
    }
  }

  FN_KERNEL float total(const float* sums, int row) const {
    const int pitch = decode_.plan.sums_pitch();
    const int splits = has(row) ? decode_.plan.splits : 0;
    sums += sums_ + row * pitch;
    float parts[kDecodeWarps];
#pragma unroll
    for (int split = 0; split < kDecodeWarps; ++split)
      parts[split] = split < splits ? sums[split * decode_.plan.rows * pitch] : 0;
    return merge_pairwise<Sum, kDecodeWarps>(parts);
  }

  const Decode& decode_;
  // In the thread's column and first row, or null.
  std::byte* result_;
  const std::byte* bias_;
  const std::byte* skip_;
  int result_step_;
  int sums_;
  uint32_t bias_bits_;
  uint32_t skip_bits_[kBatch];
};

}  // namespace fused_norm::cuda
