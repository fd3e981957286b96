// The norms at the ATen level: one call type for all six functions.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "ops/outputs.h"

namespace fused_norm {

struct NormCall {
  using Shape = c10::SmallVector<c10::SymInt, 4>;

  at::Tensor input;
  at::Tensor skip;
  at::Tensor weight;
  at::Tensor bias;
  std::optional<double> eps;
  std::optional<Shape> normalized_shape;  // without one, the last dimension
  bool centered = true;
  at::Tensor input_bias;
  double skip_scale = 1;
  bool strict = false;
  bool return_sum = false;
  bool return_stats = false;
  double weight_offset = 0;
  bool round_before_weight = false;
  std::optional<at::ScalarType> out_dtype;

  at::Tensor out;
  bool in_place = false;

  // In the order of the operators' schemas.
  template <class Visit>
  void for_each_argument(Visit&& visit) {
    visit("input", input);
    visit("skip", skip);
    visit("weight", weight);
    visit("bias", bias);
    visit("eps", eps);
    visit("normalized_shape", normalized_shape);
    visit("centered", centered);
    visit("input_bias", input_bias);
    visit("skip_scale", skip_scale);
    visit("strict", strict);
    visit("return_sum", return_sum);
    visit("return_stats", return_stats);
    visit("weight_offset", weight_offset);
    visit("round_before_weight", round_before_weight);
    visit("out_dtype", out_dtype);
  }

  // The Python function that makes such a call.
  const char* name() const;

  // The caller's tensors that take the place of the first outputs.
  Tensors targets() const;

  // Throws unless `run` would accept the call.
  void check() const;

  // The result, then what was asked for of sum, mean and rstd. Meta tensors get shapes alone.
  Tensors run() const;
};

}  // namespace fused_norm
