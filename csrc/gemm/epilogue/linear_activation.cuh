// Linear layers with a bias, an activation and a gate.
#pragma once

#include "gemm/epilogue/activation.cuh"
#include "gemm/epilogue/linear.cuh"

namespace fused_norm::cuda {

template <int kColumns, class T>
class LinearActivation : public LinearEpilogue<LinearActivation<kColumns, T>, kColumns, T> {
  using Base = LinearEpilogue<LinearActivation, kColumns, T>;
  using Base::arguments_;
  using Base::held_;
  using Base::kPairs;
  using Base::step_;

 public:
  static constexpr int kSteps = Base::kBoxes;
  using Base::Base;

  template <class Ring>
  FN_KERNEL void take_tile(Ring&, int tile_first, int) {
    this->add_bias();
    this->hold_tile(tile_first);
  }

  // One box of a result.
  FN_KERNEL void step() {
    const Linear& linear = arguments_.gemm;
    uint32_t pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = this->held_pair(step_, i);
    visit_activation(linear.activation, [&](auto function) { activate(pairs, function); });
    if (linear.gated && linear.activation == Activation::kNone)
      activate(pairs, [](float x) { return x; });
    const auto [layer, column] = linear.place(this->held_column_ + step_ * kBox);
    this->write([&](int i) { return pairs[i]; }, layer, column);
    step_ += linear.gated ? 2 : 1;
  }

 private:
  template <class Function>
  FN_KERNEL void activate(uint32_t (&pairs)[kPairs], Function function) const {
    constexpr float kOnes[] = {1, 1};
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      // A gate's box comes before the one that it multiplies.
      const uint32_t up = step_ == 0 ? held_[kPairs + i] : held_[(kSteps - 1) * kPairs + i];
      const uint32_t factors = arguments_.gemm.gated ? up : Packing<T>::pack(kOnes);
      float pair[2];
#pragma unroll
      for (int j = 0; j < 2; ++j)
        pair[j] = function(Packing<T>::unpack(pairs[i], j)) * Packing<T>::unpack(factors, j);
      pairs[i] = Packing<T>::pack(pair);
    }
  }
};

}  // namespace fused_norm::cuda
