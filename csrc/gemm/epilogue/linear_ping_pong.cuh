// Linear layers with a bias, an activation and a gate, in warpgroups that take turns.
//
// Alone, a warpgroup needs 192 accumulators a thread to keep up with its operands' traffic. They
// hold a tile of 192 rows by 128 columns, transposed: the weights are WGMMA's first operand. So
// columns still come in whole boxes, and a thread holds a gate beside what it multiplies.
#pragma once

#include "gemm/epilogue/activation.cuh"
#include "gemm/epilogue/linear.cuh"

namespace fused_norm::cuda {

template <class T>
class LinearPingPong : public EpilogueDefaults {
 public:
  using Arguments = LinearArguments;
  static constexpr int kTile = kShortSide;
  using Operands = LinearOperands<kTile>;
  static constexpr bool kOneTile = true;
  static constexpr bool kPingPong = true;
  static constexpr int kRegisters = 232;

  FN_KERNEL LinearPingPong(const Arguments& arguments, std::byte* shared, int warp)
      : arguments_(arguments),
        buffer_(shared + arguments.plan.staging_offset(arguments.gemm.k) +
                warp / kGroupWarps * kBoxBytes),
        warp_(warp) {}

  FN_KERNEL void begin(const Task& task) {
    first_row_ = task.first_row;
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      places_[box] = arguments_.gemm.place(task.first_column + box * kBox);
      const Linear::Layer& layer = arguments_.gemm.layer[places_[box].layer];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column =
            places_[box].column + warp_ % kGroupWarps * kWarpRows + lane() / 4 + 8 * half;
        biases_[box][half] = ptx::load_element<2>(layer.bias + 2 * int64_t{column},
                                                  layer.bias != nullptr && column < layer.n);
      }
    }
  }

  template <class Ring, class Issued>
  FN_KERNEL void multiply(Ring& mainloop, Issued issued) {
    mainloop.template multiply_alone<kBFloat16>(values_[0], values_[1],
                                                !arguments_.gemm.weights_along_n, issued);
  }

  template <class Ring>
  FN_KERNEL void take_tile(Ring&, int, int) {
    if (arguments_.gemm.has_bias) add_bias();
#pragma unroll
    for (int part = 0; part < kRowBoxes; ++part) {
      float* first = values_[0] + part * kPerBox;
      float* second = values_[1] + part * kPerBox;
      activate(first);
      if (arguments_.gemm.gated) {
#pragma unroll
        for (int i = 0; i < kPerBox; ++i) first[i] *= second[i];
      }
      write(first, places_[0], part);
      if (arguments_.gemm.gated) continue;
      activate(second);
      write(second, places_[1], part);
    }
  }

  static FN_KERNEL void close() { EpilogueStore::close(); }

 private:
  static constexpr int kRowBoxes = kLongSide / kBox;
  static constexpr bool kBFloat16 = std::is_same_v<T, __nv_bfloat16>;
  static constexpr int kPerBox = kBox / 2;

  static FN_KERNEL int lane() { return threadIdx.x % kWarpSize; }

  FN_KERNEL void add_bias() {
#pragma unroll
    for (int box = 0; box < 2; ++box) {
#pragma unroll
      for (int e = 0; e < kRowBoxes * kPerBox; ++e)
        values_[box][e] += Packing<T>::unpack(biases_[box][Accumulator<kTile>::half(e)], 0);
    }
  }

  FN_KERNEL void activate(float* x) const {
    visit_activation<kBFloat16>(arguments_.gemm.activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kPerBox; ++i) x[i] = function(x[i]);
    });
  }

  // A warp has 16 columns of the box, and sends 16 of its rows.
  FN_KERNEL void write(const float* x, Linear::Place place, int part) const {
    const int barrier = kEpilogueBarriers + warp_ / kGroupWarps;
    const int warp = warp_ % kGroupWarps;
    const auto pair = [&](int i) { return Packing<T>::pack(x + 2 * i); };
    ptx::wait_for_boxes<0>();
    ptx::barrier_sync(barrier, kGroupThreads);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::store_transposed_matrices(
          swizzled(buffer_, lane() / 16 * 8 + lane() % 8, 2 * warp + lane() / 8 % 2) +
              i * kStagingBytes,
          {pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3)});
    }
    ptx::publish_to_tma();
    ptx::barrier_sync(barrier, kGroupThreads);
    ptx::store_box(arguments_.results[place.layer],
                   {place.column, first_row_ + part * kBox + warp * kWarpRows},
                   buffer_ + warp * kStagingBytes);
  }

  const Arguments& arguments_;
  std::byte* buffer_;
  int warp_;
  int first_row_;
  Linear::Place places_[2];
  uint32_t biases_[2][2];
  float values_[2][kRowBoxes * kPerBox] = {};
};

}  // namespace fused_norm::cuda
