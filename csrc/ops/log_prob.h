// linear_log_prob at the ATen level.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/outputs.h"

namespace fused_norm {

struct LogProbCall {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor target;
  at::Tensor bias;
  double scale = 1;
  int64_t ignore_index = -100;
  bool return_entropy = false;

  template <class Visit>
  void for_each_argument(Visit&& visit) {
    visit("input", input);
    visit("weight", weight);
    visit("target", target);
    visit("bias", bias);
    visit("scale", scale);
    visit("ignore_index", ignore_index);
    visit("return_entropy", return_entropy);
  }

  static const char* name() { return "linear_log_prob"; }
  // The log-probabilities, then the entropies if asked for.
  Tensors run() const;
};

}  // namespace fused_norm
