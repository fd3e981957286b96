// Chooses between cuBLAS and the direct GEMM for a workspace's logits, and shapes the latter.
#pragma once

#include <cstdint>
#include <optional>

#include "core/device.h"
#include "gemm/direct.h"

namespace fused_norm {

// Of operands that DirectGemm can address.
struct DirectProblem {
  int64_t batch;
  int64_t m;
  int64_t n;
  int64_t k;
  int element_size;
};

struct DirectPlan {
  DirectTile tile{1};
  int splits = 1;  // warps that divide k
  int tiles_per_block = 1;
  double time = 0;  // estimated, in microseconds
};

// Tests and tuning runs fix parts of the plan; the rest is derived.
struct DirectRequest {
  std::optional<bool> direct;  // where that is possible
  std::optional<int> fragments;
  std::optional<int> splits;
};

// Nothing where cuBLAS is faster. Throws std::invalid_argument if no kernel runs the request.
std::optional<DirectPlan> plan_direct(const DirectProblem& problem, const DeviceFacts& device,
                                      const DirectRequest& request);

}  // namespace fused_norm
