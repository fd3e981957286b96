// Linear layers with a bias, an activation and a gate.
#pragma once

#include "gemm/epilogue/activation.cuh"
#include "gemm/epilogue/linear.cuh"

namespace fused_norm::cuda {

template <int kColumns, class T>
class LinearActivation : public LinearEpilogue<kColumns, T> {
  using Base = LinearEpilogue<kColumns, T>;
  using Base::arguments_;
  using Base::tile_;
  using typename Base::Part;

 public:
  using Base::Base;

  template <class Ring>
  FN_KERNEL void take_tile(Ring&, int tile_first, int) {
    const Linear& linear = arguments_.gemm;
    this->add_bias(tile_first);
    activate(0);
    if (linear.gated) {
      tile_.each([&](float& x, int e) {
        if (e / Part::kPerBox % 2 == 0) x *= tile_.values[e + Part::kPerBox];
      });
    } else {
      activate(1);
    }
#pragma unroll
    for (int box = 0; box < Base::kBoxes; ++box) {
      if (box % 2 == 0 || !linear.gated) this->write(tile_first, box);
    }
  }

 private:
  // The even or the odd boxes.
  FN_KERNEL void activate(int parity) {
    visit_activation(arguments_.gemm.activation, [&](auto function) {
      tile_.each([&](float& x, int e) {
        if (e / Part::kPerBox % 2 == parity) x = function(x);
      });
    });
  }
};

}  // namespace fused_norm::cuda
