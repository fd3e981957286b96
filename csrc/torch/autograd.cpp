#include "torch/autograd.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace fused_norm {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// An operator, because torch.compile traces the backward pass of a forward-only call too. It
// must fail when that pass runs, not when it is traced.
at::Tensor no_backward(const at::Tensor& gradient, std::string_view function) {
  TORCH_CHECK(gradient.is_meta(), function,
              ": fused_norm is for inference and has no backward pass. Use PyTorch's own operator "
              "where gradients are needed, or torch.no_grad() where they are not");
  return gradient.new_empty({}, at::kFloat);  // `gradient` may be that of quantised values
}

struct FusedNormForwardOnly : torch::autograd::Function<FusedNormForwardOnly> {
  static variable_list forward(AutogradContext* context, at::TensorList tracked,
                               const char* function, c10::function_ref<Tensors()> run) {
    c10::impl::GenericList shapes(c10::AnyType::get());
    for (const at::Tensor& tensor : tracked) shapes.emplace_back(tensor.sym_sizes());
    context->saved_data["shapes"] = std::move(shapes);
    context->saved_data["function"] = function;
    const Tensors outputs = run();
    return {outputs.begin(), outputs.end()};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const auto op = c10::Dispatcher::singleton()
                               .findSchemaOrThrow("fused_norm::no_backward", "")
                               .typed<decltype(no_backward)>();
    const at::Tensor failure = op.call(gradients[0], context->saved_data["function"].toStringRef());
    variable_list results;
    for (const c10::IValue& shape : context->saved_data["shapes"].toListRef()) {
      results.push_back(failure.expand_symint(shape.toSymIntVector()));
    }
    results.resize(results.size() + 2);  // for `function` and `run`
    return results;
  }
};

bool has_tangent(const at::Tensor& tensor) {
  return tensor._fw_grad(/*level=*/0).defined();
}

}  // namespace

bool is_tracked(const at::Tensor& tensor) {
  return tensor.defined() &&
         ((tensor.requires_grad() && at::GradMode::is_enabled()) || has_tangent(tensor));
}

Tensors forward_only(const char* function, const Tensors& tracked,
                     c10::function_ref<Tensors()> forward) {
  TORCH_CHECK(std::none_of(tracked.begin(), tracked.end(), has_tangent), function,
              ": fused_norm is for inference and has no forward-mode derivative");
  const variable_list outputs =
      FusedNormForwardOnly::apply(at::TensorList(tracked), function, forward);
  return {outputs.begin(), outputs.end()};
}

void check_autograd_allows_write(const at::Tensor& tensor) {
  torch::autograd::check_inplace(tensor, /*requires_grad=*/true);
}

void bump_versions(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_inference()) torch::autograd::impl::bump_version(tensor);
  }
}

TORCH_LIBRARY_FRAGMENT(fused_norm, library) {
  library.def("no_backward(Tensor gradient, str function) -> Tensor");
  library.impl("no_backward", c10::DispatchKey::CompositeExplicitAutograd, &no_backward);
}

}  // namespace fused_norm
