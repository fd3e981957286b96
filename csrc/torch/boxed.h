// Dispatcher kernels for any call type: a struct with for_each_argument, name and run.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "torch/autograd.h"

namespace fused_norm {

template <class T>
void unbox(const c10::IValue& value, T& field) {
  field = value.to<T>();
}

inline void unbox(const c10::IValue& value, at::Tensor& field) {
  if (value.isTensor()) field = value.toTensor();
}

inline void unbox(const c10::IValue& value, std::vector<at::Tensor>& field) {
  for (const c10::IValue& item : value.toListRef()) unbox(item, field.emplace_back());
}

template <unsigned kInline>
void unbox(const c10::IValue& value, std::optional<c10::SmallVector<c10::SymInt, kInline>>& field) {
  if (value.isNone()) return;
  const std::vector<c10::SymInt> sizes = value.toSymIntVector();
  field.emplace(sizes.begin(), sizes.end());
}

template <class T>
c10::IValue box(const T& field) {
  return field;
}

inline c10::IValue box(const at::Tensor& field) {
  return field.defined() ? c10::IValue(field) : c10::IValue();
}

template <unsigned kInline>
c10::IValue box(const std::optional<c10::SmallVector<c10::SymInt, kInline>>& field) {
  return field ? c10::IValue(c10::SymIntArrayRef(*field)) : c10::IValue();
}

inline c10::ArrayRef<c10::IValue> arguments_of(const c10::OperatorHandle& op,
                                               const torch::jit::Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

template <class Call>
Call unbox_call(c10::ArrayRef<c10::IValue> arguments) {
  Call call;
  const c10::IValue* next = arguments.begin();
  Call::for_each_argument(call, [&](const Parameter&, auto& field) { unbox(*next++, field); });
  return call;
}

inline Tensors pop_tensors(torch::jit::Stack& stack) {
  const std::vector<at::Tensor> tensors = torch::jit::pop(stack).toTensorVector();
  return {tensors.begin(), tensors.end()};
}

inline void redispatch_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                      torch::jit::Stack* stack) {
  const at::AutoDispatchBelowAutograd guard;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

// An operator that writes to none of its arguments and returns Tensor[].
template <class Call>
struct FunctionalOperator {
  static void define(torch::Library& library, const std::string& name) {
    library.def(std::format("{}({}) -> Tensor[]", name, schema_arguments<Call>()).c_str(),
                {at::Tag::pt2_compliant_tag});
    // One kernel for CPU, CUDA and fake tensors, so that all three get the same checks.
    library.impl(name.c_str(), c10::DispatchKey::CompositeExplicitAutograd,
                 torch::CppFunction::makeFromBoxedFunction<&backend>());
    library.impl(name.c_str(), c10::DispatchKey::Autograd,
                 torch::CppFunction::makeFromBoxedFunction<&autograd>());
  }

  static void backend(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const auto arguments = arguments_of(op, *stack);
    const Tensors outputs = unbox_call<Call>(arguments).run();
    torch::jit::drop(*stack, arguments.size());
    stack->emplace_back(at::TensorList(outputs));
  }

  static void autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
    Call call = unbox_call<Call>(arguments_of(op, *stack));
    const Tensors tracked = tracked_inputs(call);
    if (tracked.empty()) return redispatch_below_autograd(op, keys, stack);
    const Tensors outputs = forward_only(call.name(), tracked, [&] {
      redispatch_below_autograd(op, keys, stack);
      return pop_tensors(*stack);
    });
    stack->emplace_back(at::TensorList(outputs));
  }
};

}  // namespace fused_norm
