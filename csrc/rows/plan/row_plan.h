// Chooses the CUDA row kernel and its launch shape. Every plan gives the same bits, so the choice
// is only ever about speed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/device.h"
#include "rows/plan/row_problem.h"

namespace fused_norm {

// The layout of a block's shared memory, in bytes; see StagedIo.
struct Staging {
  static constexpr int kParameters = 2;

  int inbox_bytes = 0;
  int first_slab = 0;
  int slab_bytes = 0;
};

struct RowPlan {
  Access access = Access::kAligned;
  bool streaming = false;  // the row is read again for each pass instead of staying in registers
  bool across = false;     // see Scope::kAcross
  int vectors = 1;         // per thread
  int threads = 1;         // per row and block; unless across, a power of two or whole warps
  int cluster = 1;         // blocks per row
  int rows_per_block = 1;  // more than one only across, or if a row fits in a warp
  int prefetch_rows = -1;  // how far ahead each row prefetches one into L2; negative for never
  Staging staging;
  int shared_bytes = 0;  // that it takes

  bool staged() const { return shared_bytes > 0; }
  Scope scope() const {
    if (across) return Scope::kAcross;
    if (cluster > 1) return Scope::kCluster;
    return threads > kWarpSize ? Scope::kBlock : Scope::kWarp;
  }
};

// Tests and tuning runs fix parts of the plan; the rest is derived.
struct PlanRequest {
  std::optional<Access> access;  // raised to the problem's own if that is more general
  std::optional<bool> streaming;
  std::optional<int> across;  // rows to a block; 0 for the other scopes
  std::optional<int> vectors;
  std::optional<int> cluster;
  std::optional<int> block;  // threads, where rows share a block or stream
  std::optional<int> prefetch_rows;
  // These two, where they are possible.
  std::optional<bool> staged;
  std::optional<bool> transposes;
};

// Throws std::invalid_argument if no kernel can run the problem as requested.
RowPlan plan_rows(const RowProblem& problem, const DeviceFacts& device, const PlanRequest& request);

std::string to_string(const RowPlan& plan);

}  // namespace fused_norm
