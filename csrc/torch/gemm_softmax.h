// gemm_softmax at the ATen level.
#pragma once

#include "torch/softmax.h"

namespace fused_norm {

struct GemmSoftmaxCall : SoftmaxOptions {
  at::Tensor a;
  at::Tensor b;
  std::optional<at::ScalarType> out_dtype;
  bool return_stats = false;

  static void for_each_argument(auto& call, auto&& visit) {
    visit({"a", Need::kPresent}, call.a);
    visit({"b", Need::kPresent}, call.b);
    for_each_option(call, visit);
    visit({"out_dtype"}, call.out_dtype);
    visit({"return_stats"}, call.return_stats);
    visit({"empty_is_nan"}, call.empty_is_nan);
    visit({"softcap"}, call.softcap);
  }

  static const char* name() { return "gemm_softmax"; }
  // The result, then each row's maximum and log-sum-exp if asked for.
  Tensors run() const;
};

}  // namespace fused_norm
