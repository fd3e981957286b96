// Adds up a decode task's splits, and applies the bias, activation, gate and residual add.
#pragma once

#include "gemm/decode/accumulator.cuh"
#include "gemm/epilogue/activation.cuh"
#include "rows/cuda/team.cuh"

namespace fused_norm::cuda {

// Of every eight rows a warp takes one, and of every 32 columns a lane takes one.
template <class T, int kRows>
class DecodeEpilogue {
 public:
  // Requests what `finish` will add, so that it has arrived by then.
  FN_KERNEL DecodeEpilogue(const Decode& decode, int task) : decode_(decode), task_(task) {
    const Linear& gemm = decode.gemm;
    if (!gemm.has_bias && gemm.skip.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (!exists(i)) break;
      const auto [layer, column, valid] = place(i);
      biases_[i] = ptx::load_element<2>(layer.bias + 2 * column, valid && layer.bias != nullptr);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        skips_[round][i] =
            ptx::load_element<2>(gemm.skip.data + row(round) * gemm.skip.step + 2 * column,
                                 valid && gemm.skip.data != nullptr && row(round) < gemm.m);
      }
    }
  }

  FN_KERNEL void finish(DecodeAccumulator<T, kRows>& accumulator, float* sums) const {
    const Linear& gemm = decode_.gemm;
    const int height = min(gemm.m, kDecodeWarps);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round * kDecodeWarps >= gemm.m) break;
      if (round > 0) __syncthreads();
      accumulator.hand_over(round * kDecodeWarps, sums, height);
      __syncthreads();
      if (row(round) >= gemm.m) continue;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if (!exists(i)) break;
        const auto [layer, column, valid] = place(i);
        float x = valid ? total(sums, height, i) + Packing<T>::unpack(biases_[i], 0) : 0;
        const float factor = __shfl_down_sync(kAllLanes, x, kGroupColumns);
        visit_activation(gemm.activation, [&](auto function) { x = function(x); });
        x = gemm.gated ? x * factor : x + Packing<T>::unpack(skips_[round][i], 0);
        const float pair[] = {x, 0};
        ptx::store(layer.result.data + row(round) * layer.result.step + 2 * column,
                   static_cast<uint16_t>(Packing<T>::pack(pair)),
                   valid && layer.result.data != nullptr);
      }
    }
  }

 private:
  static constexpr int kRounds = kRows / kDecodeWarps;
  static constexpr int kColumns = kMaxTaskColumns / kWarpSize;

  struct Place {
    const Linear::Layer& layer;
    int column;
    bool valid;
  };

  static FN_KERNEL int row(int round) { return round * kDecodeWarps + threadIdx.x / kWarpSize; }
  static FN_KERNEL int column(int i) { return i * kWarpSize + threadIdx.x % kWarpSize; }
  // For any lane.
  FN_KERNEL bool exists(int i) const { return i * kWarpSize < decode_.plan.groups * kGroupColumns; }

  FN_KERNEL Place place(int i) const {
    const int group = column(i) / kGroupColumns;
    const auto [index, first] = decode_.gemm.template place<kGroupColumns>(
        (task_ * decode_.plan.groups + group) * kGroupColumns);
    const Linear::Layer& layer = decode_.gemm.layer[index];
    const int own = first + column(i) % kGroupColumns;
    return {layer, own, group < decode_.plan.groups && own < layer.n};
  }

  FN_KERNEL float total(const float* sums, int height, int i) const {
    const int pitch = decode_.plan.sums_pitch();
    float parts[kDecodeWarps];
#pragma unroll
    for (int split = 0; split < kDecodeWarps; ++split) {
      const bool used = split < decode_.plan.splits;
      parts[split] = used ? sums[(split * height + row(0)) * pitch + column(i)] : 0;
    }
    return merge_pairwise<Sum, kDecodeWarps>(parts);
  }

  const Decode& decode_;
  int task_;
  uint32_t biases_[kColumns] = {};
  uint32_t skips_[kRounds][kColumns] = {};
};

}  // namespace fused_norm::cuda
