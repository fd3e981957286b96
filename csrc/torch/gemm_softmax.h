// gemm_softmax at the ATen level.
#pragma once

#include "torch/softmax.h"

namespace fused_norm {

struct GemmSoftmaxCall : SoftmaxOptions {
  at::Tensor a;
  at::Tensor b;
  std::optional<at::ScalarType> out_dtype;
  bool return_stats = false;

  template <class Visit>
  void for_each_argument(Visit&& visit) {
    visit("a", a);
    visit("b", b);
    for_each_option(visit);
    visit("out_dtype", out_dtype);
    visit("return_stats", return_stats);
    visit("empty_is_nan", empty_is_nan);
  }

  static const char* name() { return "gemm_softmax"; }
  // The result, then each row's maximum and log-sum-exp if asked for.
  Tensors run() const;
};

}  // namespace fused_norm
