// Runs validated linear layers in our own kernel, where that is possible and faster.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "gemm/linear.h"
#include "gemm/plan/linear_plan.h"
#include "torch/linear.h"

namespace fused_norm {

struct LinearLayer {
  at::Tensor weight;
  at::Tensor bias;
};

// What the planner is told of layers that read `m` rows. Only shapes and dtypes matter.
LinearProblem linear_problem(int64_t m, int64_t k, std::span<const int64_t> widths, bool gated,
                             bool activates, bool adds);

// One launch. Its tensors are all of one dtype.
struct FusedLinear {
  at::Tensor input;
  std::span<const LinearLayer> layers;
  Activation activation = Activation::kNone;
  bool gated = false;
  at::Tensor skip;
  const NormLinearCall* heads = nullptr;  // the call, if it may have attention heads
  const LinearSkipCall* norm = nullptr;   // the call, if it has a norm of the sum

  LinearPlan plan() const;

  // `results` are contiguous. If the plan normalises, they are the norm and perhaps the sum.
  void run(const LinearPlan& plan, std::span<const at::Tensor> results) const;
};

}  // namespace fused_norm
