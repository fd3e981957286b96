// linear_log_prob at the ATen level.
#pragma once

#include <ATen/core/Tensor.h>

#include "torch/outputs.h"

namespace fused_norm {

struct LogProbCall {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor target;
  at::Tensor bias;
  double scale = 1;
  int64_t ignore_index = -100;
  bool return_entropy = false;
  // With a vocabulary, weight and bias are its entries from first_index on. The results are those
  // of a softmax over these alone, and NaN for a target among the others.
  int64_t first_index = 0;
  std::optional<int64_t> vocabulary;

  template <class Visit>
  void for_each_argument(Visit&& visit) {
    visit("input", input);
    visit("weight", weight);
    visit("target", target);
    visit("bias", bias);
    visit("scale", scale);
    visit("ignore_index", ignore_index);
    visit("return_entropy", return_entropy);
    visit("first_index", first_index);
    visit("vocabulary", vocabulary);
  }

  static const char* name() { return "linear_log_prob"; }
  // The log-probabilities, the entropies if asked for, and with a vocabulary the log-sum-exps.
  Tensors run() const;
};

}  // namespace fused_norm
