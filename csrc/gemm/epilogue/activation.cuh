// The activations, in float32 and far more exact than a half-precision result.
#pragma once

#include <numbers>

#include "core/online_softmax.h"
#include "gemm/linear.h"

namespace fused_norm::cuda {

// Unlike fmaxf, it keeps a NaN.
FN_KERNEL float relu(float x) {
  return Magnitude::merge(x, 0.0F);
}

// x / (1 + 2^bits).
FN_KERNEL float times_sigmoid(float x, float bits) {
  return x * reciprocal(1 + power_of_two(bits));
}

// The highest power first.
template <int kCount>
FN_KERNEL float polynomial(float x, const float (&coefficients)[kCount]) {
  float sum = coefficients[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) sum = fmaf(sum, x, coefficients[i]);
  return sum;
}

// x Φ(x) is max(x, 0) - |x| Φ(-|x|), and the logarithm of that tail is nearly a parabola. The
// polynomials are minimax fits to it on [0, 6], and fall steadily beyond. erff takes twice as long.
// The short one is within a tenth of bfloat16's last place.
template <bool kBFloat16>
FN_KERNEL float gelu(float x) {
  constexpr float kLong[] = {-1.83476155e-06F, 6.15972312e-05F, -0.000930515887F, 0.00850785287F,
                             -0.0539599838F,   -0.45846449F,    -1.151251F,       -0.999995301F};
  constexpr float kShort[] = {-0.000201685984F, 0.00446765609F, -0.0428331735F,
                              -0.472784174F,    -1.14440168F,   -1.00053111F};
  const float t = fminf(fabsf(x), 14);
  return fmaf(-t, power_of_two(kBFloat16 ? polynomial(t, kShort) : polynomial(t, kLong)), relu(x));
}

// (1 + tanh u) / 2 is the sigmoid of 2u.
FN_KERNEL float gelu_tanh(float x) {
  constexpr float kRate =
      -2 * kNaturalRate * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  return times_sigmoid(x, x * fmaf(x * x, 0.044715F * kRate, kRate));
}

// Calls use(function), unless there is no activation. kBFloat16 says that the result will be that.
template <bool kBFloat16 = false, class Use>
FN_KERNEL void visit_activation(Activation activation, Use use) {
  if (activation == Activation::kSilu) {
    use([](float x) { return times_sigmoid(x, x * -kNaturalRate); });
  } else if (activation == Activation::kGelu) {
    use([](float x) { return gelu<kBFloat16>(x); });
  } else if (activation == Activation::kGeluTanh) {
    use([](float x) { return gelu_tanh(x); });
  } else if (activation == Activation::kRelu) {
    use([](float x) { return relu(x); });
  }
}

}  // namespace fused_norm::cuda
