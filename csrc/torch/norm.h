// The norms at the ATen level: one call type for all six functions.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "rows/ops/norm.h"
#include "torch/arguments.h"
#include "torch/outputs.h"
#include "torch/rotary.h"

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
  Rotary rotary;

  at::Tensor out;
  bool in_place = false;  // the sum goes to skip

  // The table of options; see arguments.h. A tensor with a slot broadcasts to input, and is
  // checked, flattened and handed to the kernel. A bool with a bit sets that.
  static void for_each_argument(auto& call, auto&& visit) {
    using enum Need;
    using Op = NormFields;
    visit({"input", kPresent, Op::kInput}, call.input);
    visit({"skip", kGiven, Op::kSkip}, call.skip);
    visit({"weight", kGiven, Op::kWeight}, call.weight);
    visit({"bias", kGiven, Op::kBias}, call.bias);
    visit({"eps", kGiven}, call.eps);
    visit({"normalized_shape", kGiven}, call.normalized_shape);
    visit({"centered", kGiven, Op::kCentered}, call.centered);
    visit({"input_bias", kOptional, Op::kInputBias}, call.input_bias);
    visit({"skip_scale"}, call.skip_scale);
    visit({"strict"}, call.strict);
    visit({"return_sum"}, call.return_sum);
    visit({"return_stats"}, call.return_stats);
    visit({"weight_offset"}, call.weight_offset);
    visit({"round_before_weight", kOptional, Op::kRoundsBeforeWeight}, call.round_before_weight);
    visit({"out_dtype"}, call.out_dtype);
    visit({"input_scale", kOptional, Op::kInputScale}, call.input_scale);
    visit({"gate", kOptional, Op::kGate}, call.gate);
    visit({"gate_first", kOptional, Op::kGateFirst}, call.gate_first);
    visit({.name = "code_dtype", .label = "quantize.dtype"}, call.quantized_dtype);
    visit({.name = "code_scale", .label = "quantize.scale"}, call.given_scale);
    visit({.name = "group_size", .label = "quantize.group_size"}, call.group_size);
    visit({"column_major_scales"}, call.column_major_scales);
    visit({.name = "cos", .label = "rotary.cos"}, call.rotary.cos);
    visit({.name = "sin", .label = "rotary.sin"}, call.rotary.sin);
    visit({.name = "interleaved", .label = "rotary.interleaved"}, call.rotary.interleaved);
  }

  // Calls visit(parameter, tensor) for the tensors that have a slot and are defined.
  static void for_each_operand(auto& call, auto visit) {
    for_each_of<at::Tensor>(call, [&](const Parameter& parameter, auto& tensor) {
      if (parameter.feature >= 0 && tensor.defined()) visit(parameter, tensor);
    });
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

// What the kernels add to the variance of rows of this dtype.
Constant epsilon(std::optional<double> given, at::ScalarType dtype);

}  // namespace fused_norm
