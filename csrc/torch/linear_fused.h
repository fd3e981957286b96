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
  bool before_norm = false;               // whether a norm of the sum follows

  LinearProblem problem() const;
  GemmPlan plan() const;

  // `results` are contiguous. Returns whether the epilogue finishes their heads.
  bool run(const GemmPlan& plan, std::span<const at::Tensor> results) const;
};

}  // namespace fused_norm
