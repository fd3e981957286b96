#include "torch/linear.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/silu.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>
#include <string_view>

#include "torch/checks.h"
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

void check_norm(const NormLinearCall& call, const Checks& checks) {
  const bool unused = call.norm_weight.defined() || call.norm_bias.defined();
  if (call.norm ? *call.norm != "rms" && *call.norm != "layer" : unused)
    checks.fail("norm is '", call.norm.value_or("None"), "'; it must be 'rms' or 'layer'");
  for (const Argument& parameter :
       {Argument{"norm_weight", call.norm_weight}, Argument{"norm_bias", call.norm_bias}}) {
    checks.floating(parameter);
    checks.shape(parameter, call.input.sym_sizes().back(), "input's last size");
  }
  checks.finite("eps", call.eps.value_or(0));
  if (call.eps.value_or(0) < 0) checks.fail("eps is ", *call.eps, "; it must not be negative");
  checks.finite("weight_offset", call.weight_offset);
  if (call.weight_offset != 0 && !call.norm_weight.defined())
    checks.fail("weight_offset is ", call.weight_offset,
                ", but there is no norm_weight to add it to");
}

// The library's GEMM, whose result is the caller's to change.
at::Tensor library_linear(const at::Tensor& input, const LinearLayer& layer) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  at::DimVector shape(input.sizes());
  shape.back() = layer.weight.size(0);
  // For anything but a matrix, ATen may round before it adds the bias.
  return at::linear(input.unsqueeze(0).flatten(0, -2), layer.weight, layer.bias)
      .contiguous()
      .view(shape);
}

at::Tensor activated(at::Tensor values, Activation activation) {
  if (activation == Activation::kRelu) values.relu_();
  if (activation == Activation::kSilu) at::silu_(values);
  if (activation == Activation::kGelu) at::gelu_(values);
  if (activation == Activation::kGeluTanh) at::gelu_(values, "tanh");
  return values;
}

at::Tensor normalized_input(const NormLinearCall& call) {
  if (!call.norm) return call.input;
  return NormCall{.input = call.input,
                  .weight = call.norm_weight,
                  .bias = call.norm_bias,
                  .eps = call.eps,
                  .normalized_shape = NormCall::Shape{call.input.size(-1)},
                  .centered = *call.norm == "layer",
                  .weight_offset = call.weight_offset}
      .run()[0];
}

// `results` come as new tensors, and may be replaced.
void run_layers(const FusedLinear& fused, std::span<at::Tensor> results) {
  const GemmPlan plan = fused.plan();
  if (plan.kind == GemmKind::kLinear) return fused.run(plan, results);
  for (size_t i = 0; i < results.size(); ++i) {
    results[i].reset();  // so that the GEMM can have its memory
    results[i] = activated(library_linear(fused.input, fused.layers[i]), fused.activation);
  }
  if (fused.gated) results[0].mul_(library_linear(fused.input, fused.layers[1]));
}

}  // namespace

Tensors NormLinearCall::run() const {
  const Checks checks(name(), {"input", input});
  const Activation function = activation_named(activation, checks);
  if (weights.empty()) checks.fail("weight is empty; it must be a Tensor, or one or more of them");
  if (!biases.empty() && biases.size() != weights.size())
    checks.fail("bias has length ", biases.size(), "; it must have weight's, ", weights.size());
  Layers layers;
  c10::SmallVector<NormCall::Shape, Linear::kMaxLayers> shapes;
  for (size_t i = 0; i < weights.size(); ++i) {
    layers.push_back({weights[i], biases.empty() ? at::Tensor() : biases[i]});
    shapes.push_back(check_layer(input, layers.back(), checks));
  }
  if (gated && (weights.size() != 2 || !same_shape(shapes[0], shapes[1])))
    checks.fail("gated is True, so weight must be (gate, up), two weights of one shape");
  check_norm(*this, checks);

  Tensors results;
  for (size_t i = 0; i < (gated ? 1 : shapes.size()); ++i)
    results.push_back(new_output(shapes[i], input.scalar_type(), input));
  if (input.is_meta() || (input.numel() == 0 && input.size(-1) > 0)) return results;
  const at::Tensor rows = normalized_input(*this);
  for (size_t first = 0; first < layers.size(); first += Linear::kMaxLayers) {
    const auto some = [first](auto& all) {
      return std::span(all.data() + first,
                       std::min<size_t>(Linear::kMaxLayers, all.size() - first));
    };
    with_fitting_clusters(
        [&] { run_layers({rows, some(layers), function, gated}, some(results)); });
  }
  return results;
}

Tensors LinearSkipCall::run() const {
  const Checks checks(name(), {"input", input});
  const std::array layers{LinearLayer{weight, bias}};
  const NormCall::Shape shape = check_layer(input, layers[0], checks);
  checks.present({"skip", skip});
  checks.floating({"skip", skip});
  checks.broadcasts({"skip", skip}, shape, "the result's shape");

  // As in PyTorch, a tensor without dimensions does not widen the sum.
  const at::ScalarType dtype = skip.dim() == 0
                                   ? input.scalar_type()
                                   : c10::promoteTypes(input.scalar_type(), skip.scalar_type());
  Tensors outputs{new_output(shape, dtype, input)};
  if (input.is_meta() || outputs[0].numel() == 0) return outputs;

  const FusedLinear fused{.input = input, .layers = layers, .skip = skip};
  with_fitting_clusters([&] {
    const GemmPlan plan = fused.plan();
    if (plan.kind == GemmKind::kLinear) return fused.run(plan, outputs);
    outputs.clear();  // so that the GEMM can have its memory
    const at::Tensor result = library_linear(input, layers[0]);
    outputs.push_back(result.scalar_type() == dtype ? result.add_(skip)
                                                    : result.add(skip).contiguous());
  });
  return outputs;
}

}  // namespace fused_norm
