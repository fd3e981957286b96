#include "torch/norm.h"

#include <ATen/ops/empty_strided.h>

#include <limits>

#include "torch/attention_heads.h"
#include "torch/checks.h"
#include "torch/execute.h"

namespace fused_norm {

Constant epsilon(std::optional<double> given, at::ScalarType dtype) {
  // F.rms_norm's default is the epsilon of the type that it computes in.
  Constant eps(given.value_or(dtype == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                   : std::numeric_limits<float>::epsilon()));
  // However small, a positive eps keeps a row of zeros from becoming NaN.
  if (eps.wide > 0) eps.narrow = std::max(eps.narrow, std::numeric_limits<float>::denorm_min());
  return eps;
}

namespace {

struct Outputs {
  at::Tensor result;
  at::Tensor scales;  // during a launch, given ones too
  at::Tensor sum;
  at::Tensor mean;
  at::Tensor rstd;

  std::array<at::Tensor*, 5> all() { return {&result, &scales, &sum, &mean, &rstd}; }
};

// Column-major, one group's scales are adjacent for all rows, as block-scaled GEMMs read them.
at::Tensor new_scales(const NormCall& call) {
  NormCall::Shape shape = call.statistics_shape();
  if (call.group_size) shape.back() = call.width() / *call.group_size;
  if (!call.group_size || !call.column_major_scales)
    return new_output(shape, at::kFloat, call.input);
  NormCall::Shape strides(shape.size(), 1);
  for (size_t dim = shape.size() - 1; dim-- > 0;) {
    strides[dim] = strides.back();
    strides.back() *= shape[dim].max(1);
  }
  return at::empty_strided_symint(shape, strides, call.input.options().dtype(at::kFloat));
}

Outputs allocate(const NormCall& call) {
  const c10::SymIntArrayRef shape = call.input.sym_sizes();
  Outputs outputs{call.result_target()};
  if (!outputs.result.defined())
    outputs.result = new_output(shape, call.result_dtype(), call.input);
  if (call.in_place) {
    outputs.sum = call.skip;
  } else if (call.return_sum) {
    outputs.sum = new_output(shape, call.sum_dtype(), call.input);
  }
  if (call.computes_scales()) outputs.scales = new_scales(call);
  if (call.return_stats) {
    const NormCall::Shape per_row = call.statistics_shape();
    if (call.centered) outputs.mean = new_output(per_row, at::kFloat, call.input);
    outputs.rstd = new_output(per_row, at::kFloat, call.input);
  }
  return outputs;
}

template <class Op>
void launch(const NormCall& call, const Outputs& outputs) {
  Operands operands;
  operands[Op::kResult] = writable_view_of(outputs.result);
  operands[Op::kSum] = writable_view_of(outputs.sum);
  operands[Op::kMean] = view_of(outputs.mean);
  operands[Op::kRstd] = view_of(outputs.rstd);
  NormCall::for_each_operand(call, [&](const Parameter& parameter, const at::Tensor& tensor) {
    operands[parameter.feature] = view_of(tensor);
  });
  const std::span<const int64_t> shape = operands[Op::kInput].sizes;

  Op op;
  op.eps = epsilon(call.eps, call.sum_dtype());
  op.inverse_width = Constant(1 / static_cast<double>(shape.back()));
  // PyTorch multiplies anything but a float64 tensor by a float32 scalar.
  const bool wide_skip = operands[Op::kSkip].dtype == DType::kFloat64;
  op.skip_scale =
      Constant(wide_skip || call.strict ? call.skip_scale : static_cast<float>(call.skip_scale));
  op.weight_offset = Constant(call.weight_offset == 0 ? -0.0 : call.weight_offset);  // w + -0 is w
  op.biased_dtype = dtype_of(call.biased_dtype());
  op.sum_dtype = dtype_of(call.sum_dtype());
  op.rounded_dtype = operands[call.quantized_dtype ? Op::kInput : Op::kResult].dtype;
  Features& features = op.rows.features;
  for_each_of<bool>(call, [&](const Parameter& parameter, bool on) {
    if (parameter.feature >= 0) features.set(parameter.feature, on);
  });
  features.set(Op::kStrict, call.strict && (call.skip.defined() || call.input_bias.defined() ||
                                            call.input_scale.defined()));
  features.set(Op::kScalesSkip, call.skip_scale != 1);
  features.set(Op::kOffsetsWeight, call.weight_offset != 0);
  if constexpr (std::is_same_v<Op, ServingNorm>) {
    operands[Op::kScale] = view_of(outputs.scales);
    op.scaled_dtype = dtype_of(call.scaled_dtype());
    if (outputs.scales.defined() && call.computes_scales()) {
      features.set(outputs.scales.size(-1) > 1 ? Op::kScalePerGroup : Op::kScalePerRow);
      op.group_size = static_cast<uint8_t>(call.group_size.value_or(0));
    }
  }
  execute(op, shape, operands, call.input.device());
}

void launch(const NormCall& call, const Outputs& outputs) {
  const bool serving =
      outputs.scales.defined() || call.input_scale.defined() || call.gate.defined();
  serving ? launch<ServingNorm>(call, outputs) : launch<Norm>(call, outputs);
}

// The kernels normalise one dimension. Merging several copies a tensor only if its strides
// allow no view.
void launch_flattened(NormCall call, const Outputs& outputs) {
  const auto rank = static_cast<int64_t>(call.normalized_rank());
  const auto flatten = [rank](at::Tensor& tensor) {
    if (tensor.defined()) tensor = tensor.flatten(-std::min(rank, tensor.dim()));
  };
  const at::DimVector row(call.input.sizes().slice(call.input.dim() - rank));
  NormCall::for_each_operand(call, [&](const Parameter&, at::Tensor& tensor) {
    at::DimVector shape(tensor.sizes().slice(0, std::max<int64_t>(tensor.dim() - rank, 0)));
    shape.append(row.begin(), row.end());
    flatten(tensor = tensor.expand(shape));
  });
  Outputs flat = outputs;
  for (at::Tensor* tensor : flat.all()) flatten(*tensor);
  launch(call, flat);
  for (const auto& [target, written] :
       {std::tie(outputs.result, flat.result), std::tie(outputs.sum, flat.sum)}) {
    if (target.defined() && !target.is_alias_of(written)) target.copy_(written.view_as(target));
  }
}

bool is_scalar(const at::Tensor& tensor) {
  return tensor.defined() && tensor.dim() == 0;
}

// PyTorch rounds a term without dimensions to the dtype of the step that takes it.
NormCall with_rounded_scalars(const NormCall& call) {
  NormCall rounded = call;
  const auto round = [](at::Tensor& term, at::ScalarType dtype) {
    if (is_scalar(term)) term = term.to(dtype).view(1);
  };
  if (is_scalar(call.skip)) {
    rounded.skip = call.skip.mul(call.skip_scale);
    rounded.skip_scale = 1;
  }
  round(rounded.input_bias, call.biased_dtype());
  round(rounded.input_scale, call.scaled_dtype());
  round(rounded.skip, call.sum_dtype());
  return rounded;
}

// Everything but a quantisation that needs a launch of its own.
void normalize(const NormCall& call, const Outputs& outputs) {
  if (is_scalar(call.skip) || is_scalar(call.input_bias) || is_scalar(call.input_scale))
    return normalize(with_rounded_scalars(call), outputs);
  if (call.rotary.cos.defined() && try_norm_of_heads(call, outputs.result)) return;
  call.normalized_rank() > 1 ? launch_flattened(call, outputs) : launch(call, outputs);
  if (call.rotary.cos.defined()) call.rotary.turn(outputs.result);
}

// Quantises contiguous values in a launch of its own, whose rows are what shares a scale.
void quantize(const NormCall& call, const at::Tensor& values, const Outputs& outputs) {
  const auto first = -static_cast<int64_t>(call.normalized_rank());
  const auto in_groups = [&](const at::Tensor& tensor, int64_t size) {
    return (tensor.dim() == 0 ? tensor : tensor.flatten(std::max(first, -tensor.dim())))
        .unsqueeze(0)
        .unflatten(-1, {-1, size});
  };
  const int64_t size = call.group_size.value_or(call.width().expect_int());
  const std::array tensors{in_groups(values, size), in_groups(outputs.result, size),
                           in_groups(outputs.scales, 1)};
  Operands operands;
  operands[ServingNorm::kInput] = view_of(tensors[0]);
  operands[ServingNorm::kResult] = writable_view_of(tensors[1]);
  operands[ServingNorm::kScale] = view_of(tensors[2]);
  ServingNorm op;
  op.rows.features.set(ServingNorm::kUnnormalized);
  op.rows.features.set(ServingNorm::kScalePerRow, call.computes_scales());
  execute(op, operands[ServingNorm::kInput].sizes, operands, values.device());
  if (!outputs.result.is_alias_of(tensors[1])) outputs.result.copy_(tensors[1].view_as(values));
}

// Whether the norm's kernel can quantise as it stores.
bool quantizes_at_once(const NormCall& call, const Outputs& outputs) {
  const bool odd_groups =
      call.group_size && outputs.scales.size(-1) > 1 && !Norm::is_group_size(*call.group_size);
  return !odd_groups && !call.rotary.cos.defined();
}

void compute(const NormCall& call, Outputs& outputs) {
  if (call.input.numel() == 0) {
    for (const at::Tensor& statistic : {outputs.mean, outputs.rstd}) {
      if (statistic.defined()) statistic.fill_(std::numeric_limits<float>::quiet_NaN());
    }
    if (outputs.scales.defined()) outputs.scales.fill_(FLT_MIN);
    return;
  }
  if (call.given_scale.defined()) outputs.scales = call.given_scale;
  if (!call.quantized_dtype || quantizes_at_once(call, outputs)) {
    normalize(call, outputs);
  } else {
    const at::Tensor values = new_output(call.input.sym_sizes(), at::kFloat, call.input);
    normalize(call, {values, {}, outputs.sum, outputs.mean, outputs.rstd});
    quantize(call, values, outputs);
  }
  if (call.given_scale.defined()) outputs.scales.reset();
}

}  // namespace

const char* NormCall::name() const {
  if (in_place) return centered ? "skip_layer_norm_" : "skip_rms_norm_";
  if (normalized_shape) return centered ? "layer_norm" : "rms_norm";
  return centered ? "skip_layer_norm" : "skip_rms_norm";
}

Tensors NormCall::targets() const {
  Tensors list;
  if (result_target().defined()) list.push_back(result_target());
  if (in_place) list.push_back(skip);
  return list;
}

Tensors NormCall::run() const {
  check();
  Outputs outputs = allocate(*this);
  if (!input.is_meta()) compute(*this, outputs);
  Tensors list;
  for (at::Tensor* tensor : outputs.all()) {
    if (tensor->defined()) list.push_back(std::move(*tensor));
  }
  return list;
}

}  // namespace fused_norm
