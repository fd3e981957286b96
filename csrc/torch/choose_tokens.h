// linear_top_k and linear_sample at the ATen level.
#pragma once

#include "torch/head.h"

namespace fused_norm {

// With `partial`, weight and bias are one process's part of the vocabulary. These operators then
// give logits in place of log-probabilities, and last each token's log-sum-exp. With top_k,
// linear_sample gives all k candidates, as the draw is among those of every process.

struct TopKCall : HeadCall {
  int64_t k = 1;
  bool partial = false;

  static void for_each_argument(auto& call, auto&& visit) {
    visit({"input", Need::kPresent}, call.input);
    visit({"weight", Need::kPresent}, call.weight);
    visit({"k", Need::kGiven}, call.k);
    visit({"bias"}, call.bias);
    visit({"scale"}, call.scale);
    for_each_option(call, visit);
    visit({"partial"}, call.partial);
    visit({"round_logits"}, call.round_logits);
  }

  static const char* name() { return "linear_top_k"; }
  // The log-probabilities, then their indices.
  Tensors run() const;
};

// The operator draws no random numbers itself, so it is a pure function to compilers, and PyTorch's
// generators see to seeds and to CUDA graphs.
struct SampleCall : HeadCall {
  static constexpr int64_t kDraws = Head::kDraws;
  static constexpr int kRandomBits = Head::kRandomBits;

  at::Tensor randomness;  // int64 [..., kDraws], each uniform below 2^kRandomBits
  std::optional<int64_t> top_k;
  bool partial = false;

  static void for_each_argument(auto& call, auto&& visit) {
    visit({"input", Need::kPresent}, call.input);
    visit({"weight", Need::kPresent}, call.weight);
    visit({"randomness", Need::kPresent}, call.randomness);
    visit({"bias"}, call.bias);
    visit({"scale"}, call.scale);
    for_each_option(call, visit);
    visit({"top_k"}, call.top_k);
    visit({"partial"}, call.partial);
  }

  static const char* name() { return "linear_sample"; }
  // The tokens, then their log-probabilities.
  Tensors run() const;
};

}  // namespace fused_norm
