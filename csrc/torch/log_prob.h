// linear_log_prob at the ATen level.
#pragma once

#include "torch/head.h"

namespace fused_norm {

struct LogProbCall : HeadCall {
  at::Tensor target;
  int64_t ignore_index = -100;
  bool return_entropy = false;
  // With a vocabulary, weight and bias are its entries from first_index on. The results are those
  // of a softmax over these alone, and NaN for a target among the others.
  int64_t first_index = 0;
  std::optional<int64_t> vocabulary;

  static void for_each_argument(auto& call, auto&& visit) {
    visit({"input", Need::kPresent}, call.input);
    visit({"weight", Need::kPresent}, call.weight);
    visit({"target", Need::kPresent}, call.target);
    visit({"bias"}, call.bias);
    visit({"scale"}, call.scale);
    visit({"ignore_index"}, call.ignore_index);
    visit({"return_entropy"}, call.return_entropy);
    visit({"first_index"}, call.first_index);
    visit({"vocabulary"}, call.vocabulary);
    for_each_option(call, visit);
    visit({"round_logits"}, call.round_logits);
  }

  static const char* name() { return "linear_log_prob"; }
  // The log-probabilities, the entropies if asked for, and with a vocabulary the log-sum-exps.
  Tensors run() const;
};

}  // namespace fused_norm
