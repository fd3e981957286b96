// Inference only: a forward pass joins the autograd graph, so that a backward pass fails loudly
// instead of dropping gradients.
#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <type_traits>
#include <vector>

#include "torch/arguments.h"
#include "torch/outputs.h"

namespace fused_norm {

// Whether autograd, in reverse or forward mode, follows this tensor.
bool is_tracked(const at::Tensor& tensor);

template <class Call>
Tensors tracked_inputs(const Call& call) {
  Tensors tracked;
  Call::for_each_argument(call, [&]<class T>(const Parameter&, const T& argument) {
    if constexpr (std::is_same_v<T, at::Tensor>) {
      if (is_tracked(argument)) tracked.push_back(argument);
    } else if constexpr (std::is_same_v<T, std::vector<at::Tensor>>) {
      std::ranges::copy_if(argument, std::back_inserter(tracked), is_tracked);
    }
  });
  return tracked;
}

// What `forward` returns, made to depend on `tracked` through a node whose backward throws.
Tensors forward_only(const char* function, const Tensors& tracked,
                     c10::function_ref<Tensors()> forward);

// Throws if autograd forbids writing to `tensor`, as it does for a leaf that requires grad.
void check_autograd_allows_write(const at::Tensor& tensor);

// Tells autograd that the tensors changed.
void bump_versions(const Tensors& tensors);

}  // namespace fused_norm
