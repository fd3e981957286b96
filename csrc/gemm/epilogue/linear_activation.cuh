// Linear layers with a bias, an activation and a gate.
#pragma once

#include "gemm/epilogue/activation.cuh"
#include "gemm/epilogue/linear.cuh"

namespace fused_norm::cuda {

template <int kColumns, class T>
class LinearActivation : public LinearEpilogue<LinearActivation<kColumns, T>, kColumns, T> {
  using Base = LinearEpilogue<LinearActivation, kColumns, T>;
  using Base::arguments_;
  using Base::step_;
  using Base::tile_;
  using typename Base::Part;

 public:
  static constexpr int kSteps = Base::kBoxes;
  using Base::Base;

  template <class Ring>
  FN_KERNEL void take_tile(Ring&, int tile_first, int) {
    this->add_bias();
    activate(0);
    if (arguments_.gemm.gated) {
      // A gate's box comes before the one that it multiplies.
      tile_.each([&](float& x, int e) {
        if (e / Part::kPerBox % 2 == 0) x *= tile_.values[e + Part::kPerBox];
      });
    } else {
      activate(1);
    }
    this->hold_tile(tile_first);
  }

  // One box of a result.
  FN_KERNEL void step() {
    const Linear& linear = arguments_.gemm;
    const auto [layer, column] = linear.place(this->held_column_ + step_ * kBox);
    this->write([&](int i) { return this->held_pair(step_, i); }, layer, column);
    step_ += linear.gated ? 2 : 1;
  }

 private:
  // The even or the odd boxes. Gating the held tile would save up to 4%, but round twice more.
  FN_KERNEL void activate(int parity) {
    visit_activation<Base::kBFloat16>(arguments_.gemm.activation, [&](auto function) {
      tile_.each([&](float& x, int e) {
        if (e / Part::kPerBox % 2 == parity) x = function(x);
      });
    });
  }
};

}  // namespace fused_norm::cuda
