#include "torch/linear.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/silu.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>
#include <string_view>

#include "torch/attention_heads.h"
#include "torch/checks.h"
#include "torch/cpu_gemm.h"
#include "torch/linear_decode.h"
#include "torch/linear_fused.h"
#include "torch/norm.h"

namespace fused_norm {
namespace {

using Layers = c10::SmallVector<LinearLayer, Linear::kMaxLayers>;

Activation activation_named(const std::optional<std::string>& name, const Checks& checks) {
  constexpr std::array<std::string_view, 4> kNames{"relu", "gelu", "gelu_tanh", "silu"};
  if (!name) return Activation::kNone;
  const auto found = std::ranges::find(kNames, *name);
  if (found == kNames.end())
    checks.fail("activation is '", *name,
                "'; it must be 'relu', 'gelu', 'gelu_tanh', 'silu' or None");
  return static_cast<Activation>(1 + (found - kNames.begin()));
}

// Checks a layer that reads `input`, and returns its result's shape.
NormCall::Shape check_layer(const at::Tensor& input, const LinearLayer& layer,
                            const Checks& checks) {
  const auto& [weight, bias] = layer;
  checks.present({"weight", weight});
  checks.floating({"input", input});
  for (const Argument& parameter : {Argument{"weight", weight}, Argument{"bias", bias}}) {
    checks.floating(parameter);
    if (parameter.tensor.defined() && parameter.tensor.dtype() != input.dtype()) {
      checks.fail(parameter.name, " has dtype ", dtype_name(parameter.tensor.scalar_type()),
                  "; it must have input's, ", dtype_name(input.scalar_type()));
    }
  }
  NormCall::Shape shape(input.sym_sizes());
  if (shape.empty()) checks.fail("input has shape []; it must be [..., hidden]");
  if (weight.dim() != 2 || !same_shape(weight.sym_size(1), shape.back()))
    checks.fail("weight has shape ", weight.sym_sizes(), "; it must be [out, ", shape.back(), "]");
  shape.back() = weight.sym_size(0);
  checks.shape({"bias", bias}, shape.back(), "its weight's first size");
  checks.allocatable(shape, input.scalar_type());
  return shape;
}

// Of a call of either type, whose norm takes rows of this `width`.
void check_norm(const auto& call, const c10::SymInt& width, const char* meaning,
                const Checks& checks) {
  const bool unused = call.norm_weight.defined() || call.norm_bias.defined();
  if (call.norm ? *call.norm != "rms" && *call.norm != "layer" : unused)
    checks.fail("norm is '", call.norm.value_or("None"), "'; it must be 'rms' or 'layer'");
  for (const Argument& parameter :
       {Argument{"norm_weight", call.norm_weight}, Argument{"norm_bias", call.norm_bias}}) {
    checks.floating(parameter);
    checks.shape(parameter, width, meaning);
  }
  TORCH_CHECK_TYPE(call.eps || call.norm != "layer", call.name(),
                   ": eps is None; it must be a number");
  checks.finite("eps", call.eps.value_or(0));
  if (call.eps.value_or(0) < 0) checks.fail("eps is ", *call.eps, "; it must not be negative");
  checks.finite("weight_offset", call.weight_offset);
  bool has_weight = call.norm_weight.defined();
  if constexpr (requires { call.head_norm_weights; })
    has_weight |= !call.norm && std::ranges::any_of(call.head_norm_weights, &at::Tensor::defined);
  if (call.weight_offset != 0 && !has_weight)
    checks.fail("weight_offset is ", call.weight_offset,
                ", but there is no norm_weight to add it to");
}

at::Tensor new_result(const at::Tensor& input, const at::Tensor& weight, at::ScalarType dtype) {
  NormCall::Shape shape(input.sym_sizes());
  shape.back() = weight.sym_size(0);
  return new_output(shape, dtype, input);
}

// A GEMM alone, whose result is the caller's to change.
at::Tensor bare_linear(const at::Tensor& input, const LinearLayer& layer) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  // For anything but a matrix, ATen may round before it adds the bias.
  if (input.dim() != 2) {
    at::DimVector shape(input.sizes());
    shape.back() = layer.weight.size(0);
    return bare_linear(input.unsqueeze(0).flatten(0, -2), layer).view(shape);
  }
  const int64_t work = input.numel() * layer.weight.size(0);
  if (input.is_cpu() && input.element_size() == 2 && outruns_aten_in_halves(work))
    return linear_on_cpu(input, layer.weight, layer.bias);
  return at::linear(input, layer.weight, layer.bias).contiguous();
}

at::Tensor activated(at::Tensor values, Activation activation) {
  if (activation == Activation::kRelu) values.relu_();
  if (activation == Activation::kSilu) at::silu_(values);
  if (activation == Activation::kGelu) at::gelu_(values);
  if (activation == Activation::kGeluTanh) at::gelu_(values, "tanh");
  return values;
}

// The row kernel's call for the norm of a call of either type.
NormCall norm_of(const auto& call, const at::Tensor& rows) {
  return {.input = rows,
          .weight = call.norm_weight,
          .bias = call.norm_bias,
          .eps = call.eps,
          .normalized_shape = NormCall::Shape{rows.size(-1)},
          .centered = call.norm == "layer",
          .weight_offset = call.weight_offset};
}

// Appends the results of layers that one launch can take. Returns whether their heads are finished.
bool run_layers(const FusedLinear& fused, Tensors& results) {
  Tensors some;
  LinearPlan plan;
  with_fitting_clusters([&] {
    some.clear();
    plan = fused.plan();
    for (const LinearLayer& layer : fused.layers.first(fused.gated ? 1 : fused.layers.size())) {
      some.push_back(plan.kind == GemmKind::kLinear
                         ? new_result(fused.input, layer.weight, fused.input.scalar_type())
                         : activated(bare_linear(fused.input, layer), fused.activation));
    }
    if (plan.kind == GemmKind::kLinear) return fused.run(plan, some);
    if (fused.gated) some[0].mul_(bare_linear(fused.input, fused.layers[1]));
  });
  results.append(some);
  return plan.finishes_heads;
}

// The call's outputs, from a temporary of its own that `skip` may still have to be added to.
Tensors finish_sum(const LinearSkipCall& call, const at::Tensor& values, const at::Tensor& skip,
                   at::ScalarType dtype) {
  const bool widens = values.scalar_type() != dtype;
  if (!call.norm) {
    if (!skip.defined()) return {values};
    return {widens ? values.add(skip).contiguous() : values.add_(skip)};
  }
  NormCall norm = norm_of(call, values);
  norm.round_before_weight = call.round_before_weight;
  norm.skip = skip;
  norm.out_dtype = dtype;
  norm.return_sum = call.return_sum && skip.defined();
  const bool keeps_values = call.return_sum && !skip.defined();
  if (!widens && !keeps_values) norm.out = values;
  Tensors outputs = norm.run();
  if (keeps_values) outputs.push_back(values);
  return outputs;
}

}  // namespace

Tensors NormLinearCall::run() const {
  const Checks checks(name(), {"input", input});
  const Activation function = activation_named(activation, checks);
  if (weights.empty()) checks.fail("weight is empty; it must be a Tensor, or one or more of them");
  for_each_of<std::vector<at::Tensor>>(*this, [&](const Parameter& parameter, const auto& list) {
    if (list.empty() || list.size() == weights.size()) return;
    checks.fail(parameter.label, " has length ", list.size(), "; it must have weight's, ",
                weights.size());
  });
  Layers layers;
  c10::SmallVector<NormCall::Shape, Linear::kMaxLayers> shapes;
  for (size_t i = 0; i < weights.size(); ++i) {
    layers.push_back({weights[i], item_of(biases, i)});
    shapes.push_back(check_layer(input, layers.back(), checks));
    check_heads(*this, i, shapes.back(), checks);
  }
  if (gated && (weights.size() != 2 || !same_shape(shapes[0], shapes[1])))
    checks.fail("gated is True, so weight must be (gate, up), two weights of one shape");
  check_norm(*this, input.sym_size(-1), "input's last size", checks);

  Tensors results;
  if (input.is_meta() || (input.numel() == 0 && input.size(-1) > 0)) {
    for (size_t i = 0; i < (gated ? 1 : shapes.size()); ++i)
      results.push_back(new_output(shapes[i], input.scalar_type(), input));
    return results;
  }
  const bool decodes = suits_decode(input, layers);
  const NormPrologue prologue = decodes ? norm_prologue(*this) : NormPrologue{};
  const at::Tensor rows = prologue.present || !norm ? input : norm_of(*this, input).run()[0];
  bool finished_heads = false;
  for (size_t first = 0; first < layers.size(); first += Linear::kMaxLayers) {
    const size_t count = std::min<size_t>(Linear::kMaxLayers, layers.size() - first);
    const FusedLinear some{rows, std::span(layers.data() + first, count), function, gated, {},
                           this};
    if (decodes) {
      results.append(run_decode(some, prologue, constant_weights));
    } else {
      finished_heads = run_layers(some, results);
    }
  }
  if (!finished_heads) finish_heads(*this, results);
  return results;
}

Tensors LinearSkipCall::run() const {
  const Checks checks(name(), {"input", input});
  const std::array layers{LinearLayer{weight, bias}};
  const NormCall::Shape shape = check_layer(input, layers[0], checks);
  checks.present({"skip", skip});
  checks.floating({"skip", skip});
  checks.broadcasts({"skip", skip}, shape, "the result's shape");
  check_norm(*this, shape.back(), "the result's last size", checks);
  if (!norm && (eps || round_before_weight || return_sum))
    checks.fail("norm is None; eps, round_before_weight and return_sum need 'rms' or 'layer'");

  // As in PyTorch, a tensor without dimensions does not widen the sum.
  const at::ScalarType dtype = skip.dim() == 0
                                   ? input.scalar_type()
                                   : c10::promoteTypes(input.scalar_type(), skip.scalar_type());
  const auto new_outputs = [&](bool two) {
    Tensors outputs{new_output(shape, dtype, input)};
    if (two) outputs.push_back(new_output(shape, dtype, input));
    return outputs;
  };
  if (input.is_meta() ||
      std::ranges::any_of(shape, [](const c10::SymInt& size) { return size == 0; }))
    return new_outputs(return_sum);

  const FusedLinear fused{
      .input = input, .layers = layers, .skip = skip, .norm = norm ? this : nullptr};
  if (suits_decode(input, layers))
    return finish_sum(*this, run_decode(fused, {}, constant_weights)[0], {}, dtype);
  Tensors outputs;
  with_fitting_clusters([&] {
    const LinearPlan plan = fused.plan();
    if (plan.kind == GemmKind::kLinear) {
      fused.run(plan, outputs = new_outputs(plan.normalizes && return_sum));
      if (!plan.normalizes) outputs = finish_sum(*this, outputs[0], {}, dtype);
    } else {
      outputs = finish_sum(*this, bare_linear(input, layers[0]), skip, dtype);
    }
  });
  return outputs;
}

}  // namespace fused_norm
