// Linear + residual add.
#pragma once

#include "gemm/epilogue/linear.cuh"

namespace fused_norm::cuda {

template <class Self, int kColumns, class T>
class SkipEpilogue : public LinearEpilogue<Self, kColumns, T> {
  using Base = LinearEpilogue<Self, kColumns, T>;

 public:
  static constexpr bool kEarlyBias = false;  // it arrives while the skip is added
  using Base::Base;

  // The skip follows a tile's operands through the ring, two boxes for each warpgroup to a stage.
  template <class Ring>
  static FN_KERNEL void load_for_tile(const LinearArguments& arguments, Ring& mainloop,
                                      const Task& task, int tile_first) {
#pragma unroll 1
    for (int first = tile_first; first < tile_first + kColumns; first += 2 * kBox) {
      mainloop.produce(4 * kBoxBytes, [&](std::byte* stage, uint64_t* barrier) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          Ring::load({&arguments.skip, {first + i / 2 * kBox, task.first_row + i % 2 * kBox}},
                     stage + i * kBoxBytes, barrier);
        }
      });
    }
  }

  template <class Ring>
  FN_KERNEL void take_tile(Ring& mainloop, int tile_first, int) {
    const Linear::Layer& layer = this->arguments_.gemm.layer[0];
#pragma unroll
    for (int box = 0; box < Base::kBoxes; ++box)
      this->biases_[box] = {layer.bias, layer.n, tile_first + box * kBox};
#pragma unroll
    for (int box = 0; box < Base::kBoxes; box += 2) {
      mainloop.consume([&](const std::byte* stage) {
        add_skip(box, stage);
        add_skip(box + 1, stage + 2 * kBoxBytes);
      });
    }
    this->add_bias();
    this->hold_tile(tile_first);
  }

 protected:
  using Base::tile_;
  using typename Base::Part;

  FN_KERNEL void write_sum(int box) {
    with_constant<Base::kBoxes>(box, [&](int index) {
      this->write([&](int i) { return this->held_[index * Base::kPairs + i]; }, 0,
                  this->held_column_ + box * kBox);
    });
  }

 private:
  // `boxes` has the block's 128 rows.
  FN_KERNEL void add_skip(int box, const std::byte* boxes) {
    const std::byte* rows = boxes + this->warp_ * kWarpRows * kBox * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 v = ptx::load_matrices(
          ptx::shared_address(swizzled(rows, Part::lane() % 16, 2 * i + Part::lane() / 16)));
      const uint32_t words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int j = 0; j < 8; ++j)
        tile_.values[box * Part::kPerBox + 8 * i + j] += Packing<T>::unpack(words[j / 2], j % 2);
    }
  }
};

template <int kColumns, class T>
struct LinearSkip : SkipEpilogue<LinearSkip<kColumns, T>, kColumns, T> {
  static constexpr int kSteps = kColumns / kBox;
  using SkipEpilogue<LinearSkip, kColumns, T>::SkipEpilogue;

  FN_KERNEL void step() { this->write_sum(this->step_++); }
};

}  // namespace fused_norm::cuda
