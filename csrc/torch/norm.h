// The norms at the ATen level: one call type for all six functions.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "torch/outputs.h"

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
  at::Tensor input_scale;
  at::Tensor gate;
  bool gate_first = false;
  // The fields of Python's Quantize.
  std::optional<at::ScalarType> quantized_dtype;
  at::Tensor given_scale;
  std::optional<int64_t> group_size;
  // The functions always ask for this layout. Stored programs may rely on row-major scales.
  bool column_major_scales = false;

  at::Tensor out;
  bool in_place = false;  // the sum goes to skip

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
    visit("input_scale", input_scale);
    visit("gate", gate);
    visit("gate_first", gate_first);
    visit("quantize.dtype", quantized_dtype);
    visit("quantize.scale", given_scale);
    visit("quantize.group_size", group_size);
    visit("column_major_scales", column_major_scales);
  }

  // The tensors that broadcast to input.
  template <class Call, class Visit>
  static void for_each_operand(Call& call, Visit visit) {
    visit("skip", call.skip);
    visit("weight", call.weight);
    visit("bias", call.bias);
    visit("input_bias", call.input_bias);
    visit("input_scale", call.input_scale);
    visit("gate", call.gate);
  }

  // The Python function that makes such a call.
  const char* name() const;

  size_t normalized_rank() const { return normalized_shape ? normalized_shape->size() : 1; }
  // Of input + input_bias, of that times input_scale, of the sum and of the result.
  at::ScalarType biased_dtype() const;
  at::ScalarType scaled_dtype() const;
  at::ScalarType sum_dtype() const;
  at::ScalarType result_dtype() const;
  // input's shape, with the normalised dimensions as 1.
  Shape statistics_shape() const;
  // The product of the normalised dimensions.
  c10::SymInt width() const;

  bool computes_scales() const { return quantized_dtype && !given_scale.defined(); }
  bool overwrites_input() const { return in_place && !quantized_dtype && !out.defined(); }
  // The caller's tensor that receives the result, if any.
  const at::Tensor& result_target() const { return overwrites_input() ? input : out; }
  // The caller's tensors that take the place of outputs.
  Tensors targets() const;

  // Throws unless `run` would accept the call.
  void check() const;

  // The result, its scales if they are computed, then what was asked for of sum, mean and rstd.
  // Meta tensors get shapes alone.
  Tensors run() const;
};

}  // namespace fused_norm
