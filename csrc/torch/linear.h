// Linear layers with the norm, activation or residual add beside them, at the ATen level.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "gemm/linear.h"
#include "torch/outputs.h"

namespace fused_norm {

// rms_norm_linear, layer_norm_linear and, without a norm, linear.
struct NormLinearCall {
  at::Tensor input;
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> biases;   // none, or one for each weight; each may be undefined
  std::optional<std::string> norm;  // "rms" or "layer"
  at::Tensor norm_weight;
  at::Tensor norm_bias;
  std::optional<double> eps;
  double weight_offset = 0;
  std::optional<std::string> activation;
  bool gated = false;

  // In the order of the operator's schema.
  template <class Visit>
  void for_each_argument(Visit&& visit) {
    visit("input", input);
    visit("weight", weights);
    visit("bias", biases);
    visit("norm", norm);
    visit("norm_weight", norm_weight);
    visit("norm_bias", norm_bias);
    visit("eps", eps);
    visit("weight_offset", weight_offset);
    visit("activation", activation);
    visit("gated", gated);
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

  template <class Visit>
  void for_each_argument(Visit&& visit) {
    visit("input", input);
    visit("weight", weight);
    visit("skip", skip);
    visit("bias", bias);
  }

  static const char* name() { return "linear_skip"; }

  Tensors run() const;
};

}  // namespace fused_norm
