// Linear layers with the norm, activation or residual add beside them, at the ATen level.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "gemm/linear.h"
#include "torch/arguments.h"
#include "torch/outputs.h"

namespace fused_norm {

// The item for weight number `index`, of a list that may be empty.
inline at::Tensor item_of(const std::vector<at::Tensor>& list, size_t index) {
  return list.empty() ? at::Tensor() : list[index];
}

// rms_norm_linear, layer_norm_linear and, without a norm, linear.
struct NormLinearCall {
  at::Tensor input;
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> biases;  // none, or one for each weight; each may be undefined
  // Likewise: how each result's heads turn, and the weights of an RMSNorm of each head before that.
  std::vector<at::Tensor> cos;
  std::vector<at::Tensor> sin;
  std::vector<at::Tensor> head_norm_weights;
  std::optional<std::string> norm;  // "rms" or "layer"
  at::Tensor norm_weight;
  at::Tensor norm_bias;
  std::optional<double> eps;
  double weight_offset = 0;
  std::optional<std::string> activation;
  bool gated = false;
  std::optional<int64_t> head_size;
  bool interleaved = false;
  bool constant_weights = false;  // for the compiler's rewrites; see Decode

  static void for_each_argument(auto& call, auto&& visit) {
    visit({"input", Need::kPresent}, call.input);
    visit({"weights", Need::kPresent, -1, "weight"}, call.weights);
    visit({"biases", Need::kGiven, -1, "bias"}, call.biases);
    visit({"cos", Need::kGiven, -1, "rotary.cos"}, call.cos);
    visit({"sin", Need::kGiven, -1, "rotary.sin"}, call.sin);
    visit({"head_norm_weights", Need::kGiven, -1, "head_norm_weight"}, call.head_norm_weights);
    visit({"norm"}, call.norm);
    visit({"norm_weight"}, call.norm_weight);
    visit({"norm_bias"}, call.norm_bias);
    visit({"eps"}, call.eps);
    visit({"weight_offset"}, call.weight_offset);
    visit({"activation"}, call.activation);
    visit({"gated"}, call.gated);
    visit({"head_size"}, call.head_size);
    visit({.name = "interleaved", .label = "rotary.interleaved"}, call.interleaved);
    visit({"constant_weights"}, call.constant_weights);
  }

  const char* name() const {
    if (!norm) return "linear";
    return *norm == "layer" ? "layer_norm_linear" : "rms_norm_linear";
  }

  // A result for each weight, or one if `gated`. Meta tensors get shapes alone.
  Tensors run() const;
};

struct LinearSkipCall {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor skip;
  at::Tensor bias;
  bool constant_weights = false;
  std::optional<std::string> norm;  // of the sum; see NormLinearCall
  at::Tensor norm_weight;
  at::Tensor norm_bias;
  std::optional<double> eps;
  double weight_offset = 0;
  bool round_before_weight = false;
  bool return_sum = false;

  static void for_each_argument(auto& call, auto&& visit) {
    visit({"input", Need::kPresent}, call.input);
    visit({"weight", Need::kPresent}, call.weight);
    visit({"skip", Need::kPresent}, call.skip);
    visit({"bias"}, call.bias);
    visit({"constant_weights"}, call.constant_weights);
    visit({"norm"}, call.norm);
    visit({"norm_weight"}, call.norm_weight);
    visit({"norm_bias"}, call.norm_bias);
    visit({"eps"}, call.eps);
    visit({"weight_offset"}, call.weight_offset);
    visit({"round_before_weight"}, call.round_before_weight);
    visit({"return_sum"}, call.return_sum);
  }

  static const char* name() { return "linear_skip"; }

  // The sum or, with a norm, its result and then the sum if that is asked for.
  Tensors run() const;
};

}  // namespace fused_norm
