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
    if (!arguments_.gemm.gated) {
      visit_activation(arguments_.gemm.activation, [&](auto function) {
        this->tile_.each([&](float& x, int) { x = function(x); });
      });
    }
    this->hold_tile(tile_first);
  }

  // One box of a result. A gate has half as many activations, few enough to be hidden here. It
  // then rounds where the unfused code does.
  FN_KERNEL void step() {
    const Linear& linear = arguments_.gemm;
    uint32_t pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = this->held_pair(step_, i);
    visit_activation(linear.gated ? linear.activation : Activation::kNone, [&](auto function) {
#pragma unroll
      for (uint32_t& pair : pairs) {
        const float values[] = {function(Packing<T>::unpack(pair, 0)),
                                function(Packing<T>::unpack(pair, 1))};
        pair = Packing<T>::pack(values);
      }
    });
    if (linear.gated) {
      // A gate's box comes before the one that it multiplies.
#pragma unroll
      for (int i = 0; i < kPairs; ++i)
        pairs[i] =
            product(pairs[i], step_ == 0 ? held_[kPairs + i] : held_[(kSteps - 1) * kPairs + i]);
    }
    const auto [layer, column] = linear.place(this->held_column_ + step_ * kBox);
    this->write([&](int i) { return pairs[i]; }, layer, column);
    step_ += linear.gated ? 2 : 1;
  }

 private:
  static FN_KERNEL uint32_t product(uint32_t a, uint32_t b) {
    using Pair = std::conditional_t<Base::kBFloat16, __nv_bfloat162, __half2>;
    const Pair pair = reinterpret_cast<const Pair&>(a) * reinterpret_cast<const Pair&>(b);
    return reinterpret_cast<const uint32_t&>(pair);
  }
};

}  // namespace fused_norm::cuda
