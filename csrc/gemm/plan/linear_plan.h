// Chooses between our kernel and the library's GEMM for linear layers and their epilogues.
#pragma once

#include <cstdint>

#include "gemm/plan/gemm_plan.h"

namespace fused_norm {

struct LinearProblem {
  int64_t m = 0;
  int64_t n = 0;  // see Linear::columns
  int64_t k = 0;
  bool fusable = false;  // aligned half-precision operands, on a device that runs our kernel
  int layers = 1;
  bool activates = false;
  bool gated = false;
  bool adds = false;
  bool has_norm = false;    // of the sum
  bool plain_norm = false;  // whether the epilogue can read that norm's parameters
  bool has_heads = false;   // with QK-norm or RoPE
  int head_size = 0;        // if the epilogue can do those, in a tile that is at least as wide
  // Whether the alternative is compiled code, which merges elementwise steps, and not eager code.
  bool compiled = false;
};

// What the epilogue leaves undone takes a pass of its own.
struct LinearPlan : GemmPlan {
  bool finishes_heads = false;
  bool normalizes = false;
};

// GemmKind::kLinear, or kWorkspace for the library's GEMM followed by separate passes. Throws
// std::invalid_argument if no kernel can run the problem as requested.
LinearPlan plan_linear(const LinearProblem& problem, const DeviceFacts& device,
                       const GemmRequest& request);

}  // namespace fused_norm
