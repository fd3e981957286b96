#include "ops/norm.h"

#include <ATen/TensorUtils.h>

#include <limits>

#include "core/norm.h"
#include "ops/checks.h"
#include "ops/execute.h"

namespace fused_norm {
namespace {

size_t normalized_rank(const NormCall& call) {
  return call.normalized_shape ? call.normalized_shape->size() : 1;
}

at::ScalarType promote(at::ScalarType dtype, const at::Tensor& addend) {
  // As in PyTorch, a tensor without dimensions does not widen a sum.
  if (!addend.defined() || addend.dim() == 0) return dtype;
  return c10::promoteTypes(dtype, addend.scalar_type());
}

at::ScalarType biased_dtype(const NormCall& call) {
  return promote(call.input.scalar_type(), call.input_bias);
}

at::ScalarType sum_dtype(const NormCall& call) {
  return promote(biased_dtype(call), call.skip);
}

at::ScalarType result_dtype(const NormCall& call) {
  return call.out_dtype.value_or(call.input.scalar_type());
}

void check_shapes(const NormCall& call, const Checks& checks) {
  const c10::SymIntArrayRef shape = call.input.sym_sizes();
  if (shape.empty()) checks.fail("input has shape []; it must have at least one dimension");
  const size_t rank = normalized_rank(call);
  const c10::SymIntArrayRef row = shape.slice(shape.size() - std::min(rank, shape.size()));
  if (call.normalized_shape && (rank == 0 || !same_shape(*call.normalized_shape, row))) {
    checks.fail("normalized_shape is ", c10::SymIntArrayRef(*call.normalized_shape),
                "; it must be one or more last dimensions of input's shape, ", shape);
  }
  checks.shape({"weight", call.weight}, row, "the normalised shape");
  checks.shape({"bias", call.bias}, row, "the normalised shape");
  checks.shape({"input_bias", call.input_bias}, row, "the normalised shape");
  checks.shape({"out", call.out}, shape, "input's shape");
  if (call.strict) {
    checks.shape({"skip", call.skip}, shape, "input's shape in strict mode");
  } else if (call.in_place) {
    checks.shape({"skip", call.skip}, shape, "input's shape to receive the sum");
  } else {
    checks.broadcasts({"skip", call.skip}, shape, "input's shape");
  }
  checks.allocatable(shape, result_dtype(call));
  if (call.return_sum) checks.allocatable(shape, sum_dtype(call));
}

void check_targets(const NormCall& call, const Checks& checks) {
  const Argument input{"input", call.input};
  const Argument skip{"skip", call.skip};
  const Argument weight{"weight", call.weight};
  const Argument bias{"bias", call.bias};
  const Argument input_bias{"input_bias", call.input_bias};
  if (call.in_place) {
    checks.writable(input, {}, {skip, weight, bias, input_bias});
    checks.writable(skip, {}, {weight, bias, input_bias});
  }
  checks.writable({"out", call.out}, {input, skip}, {weight, bias, input_bias});
}

double epsilon(const NormCall& call) {
  // F.rms_norm's default is the epsilon of the type that it computes in.
  if (!call.eps) {
    return sum_dtype(call) == at::kDouble ? std::numeric_limits<double>::epsilon()
                                          : std::numeric_limits<float>::epsilon();
  }
  return *call.eps;
}

struct Outputs {
  at::Tensor result;
  at::Tensor sum;
  at::Tensor mean;
  at::Tensor rstd;
};

Outputs allocate(const NormCall& call) {
  const c10::SymIntArrayRef shape = call.input.sym_sizes();
  Outputs outputs;
  if (call.in_place) {
    outputs.result = call.input;
    outputs.sum = call.skip;
  } else {
    outputs.result =
        call.out.defined() ? call.out : new_output(shape, result_dtype(call), call.input);
    if (call.return_sum) outputs.sum = new_output(shape, sum_dtype(call), call.input);
  }
  if (call.return_stats) {
    NormCall::Shape per_row(shape.begin(), shape.end() - normalized_rank(call));
    per_row.resize(shape.size(), 1);
    if (call.centered) outputs.mean = new_output(per_row, at::kFloat, call.input);
    outputs.rstd = new_output(per_row, at::kFloat, call.input);
  }
  return outputs;
}

void launch(const NormCall& call, const Outputs& outputs) {
  Operands operands;
  operands[Norm::kResult] = writable_view_of(outputs.result);
  operands[Norm::kSum] = writable_view_of(outputs.sum);
  operands[Norm::kMean] = view_of(outputs.mean);
  operands[Norm::kRstd] = view_of(outputs.rstd);
  operands[Norm::kInput] = view_of(call.input);
  operands[Norm::kSkip] = view_of(call.skip);
  operands[Norm::kWeight] = view_of(call.weight);
  operands[Norm::kBias] = view_of(call.bias);
  operands[Norm::kInputBias] = view_of(call.input_bias);
  const std::span<const int64_t> shape = operands[Norm::kInput].sizes;

  Norm op;
  op.eps = Constant(epsilon(call));
  // However small, a positive eps keeps a row of zeros from becoming NaN.
  if (op.eps.wide > 0)
    op.eps.narrow = std::max(op.eps.narrow, std::numeric_limits<float>::denorm_min());
  op.inverse_width = Constant(1 / static_cast<double>(shape.back()));
  // PyTorch multiplies anything but a float64 tensor by a float32 scalar.
  const bool wide_skip = operands[Norm::kSkip].dtype == DType::kFloat64;
  op.skip_scale =
      Constant(wide_skip || call.strict ? call.skip_scale : static_cast<float>(call.skip_scale));
  op.weight_offset = Constant(call.weight_offset == 0 ? -0.0 : call.weight_offset);  // w + -0 is w
  op.biased_dtype = dtype_of(biased_dtype(call));
  op.sum_dtype = dtype_of(sum_dtype(call));
  Features& features = op.rows.features;
  features.set(Norm::kCentered, call.centered);
  features.set(Norm::kStrict, call.strict && (call.skip.defined() || call.input_bias.defined()));
  features.set(Norm::kScalesSkip, call.skip_scale != 1);
  features.set(Norm::kOffsetsWeight, call.weight_offset != 0);
  features.set(Norm::kRoundsBeforeWeight, call.round_before_weight);
  execute(op, shape, operands, call.input.device());
}

// The kernels normalise one dimension. Merging several copies a tensor only if its strides
// allow no view.
void launch_flattened(NormCall call, const Outputs& outputs) {
  const auto rank = static_cast<int64_t>(normalized_rank(call));
  if (call.skip.defined()) call.skip = call.skip.expand_as(call.input);
  Outputs flat = outputs;
  for (at::Tensor* tensor : {&call.input, &call.skip, &call.weight, &call.bias, &call.input_bias,
                             &flat.result, &flat.sum, &flat.mean, &flat.rstd}) {
    if (tensor->defined()) *tensor = tensor->flatten(-rank);
  }
  launch(call, flat);
  for (const auto& [target, written] :
       {std::tie(outputs.result, flat.result), std::tie(outputs.sum, flat.sum)}) {
    if (target.defined() && !target.is_alias_of(written)) target.copy_(written.view_as(target));
  }
}

void compute(const NormCall& call, const Outputs& outputs) {
  if (call.input.numel() == 0) {
    for (const at::Tensor& statistic : {outputs.mean, outputs.rstd}) {
      if (statistic.defined()) statistic.fill_(std::numeric_limits<float>::quiet_NaN());
    }
  } else if (call.skip.defined() && call.skip.dim() == 0) {
    // PyTorch rounds such a skip to the sum's dtype before it adds.
    NormCall rounded = call;
    rounded.skip = call.skip.mul(call.skip_scale).to(sum_dtype(call)).view(1);
    rounded.skip_scale = 1;
    compute(rounded, outputs);
  } else if (normalized_rank(call) > 1) {
    launch_flattened(call, outputs);
  } else {
    launch(call, outputs);
  }
}

}  // namespace

const char* NormCall::name() const {
  if (in_place) return centered ? "skip_layer_norm_" : "skip_rms_norm_";
  if (normalized_shape) return centered ? "layer_norm" : "rms_norm";
  return centered ? "skip_layer_norm" : "skip_rms_norm";
}

Tensors NormCall::targets() const {
  if (in_place) return {input, skip};
  return out.defined() ? Tensors{out} : Tensors{};
}

void NormCall::check() const {
  TORCH_CHECK_TYPE(eps || !centered, name(), ": eps is None; it must be a number");
  const Checks checks(name(), {"input", input});
  if (!normalized_shape || in_place) checks.present({"skip", skip});
  for (const Argument& argument : std::initializer_list<Argument>{{"input", input},
                                                                  {"skip", skip},
                                                                  {"weight", weight},
                                                                  {"bias", bias},
                                                                  {"input_bias", input_bias},
                                                                  {"out", out}}) {
    checks.floating(argument);
  }
  checks.floating("out_dtype", result_dtype(*this));
  if (out.defined() && out_dtype && out.scalar_type() != *out_dtype) {
    checks.fail("out has dtype ", dtype_name(out.scalar_type()), "; it must have out_dtype, ",
                dtype_name(*out_dtype));
  }
  if (eps && !(*eps >= 0)) checks.fail("eps is ", *eps, "; it must be zero or positive");
  checks.finite("eps", eps.value_or(0));
  checks.finite("skip_scale", skip_scale);
  checks.finite("weight_offset", weight_offset);
  if (weight_offset != 0 && !weight.defined()) {
    checks.fail("weight_offset is ", weight_offset, "; without a weight it must be 0");
  }
  check_shapes(*this, checks);
  check_targets(*this, checks);
}

Tensors NormCall::run() const {
  check();
  Outputs outputs = allocate(*this);
  if (!input.is_meta()) compute(*this, outputs);
  Tensors list;
  for (at::Tensor* tensor : {&outputs.result, &outputs.sum, &outputs.mean, &outputs.rstd}) {
    if (tensor->defined()) list.push_back(std::move(*tensor));
  }
  return list;
}

}  // namespace fused_norm
