// Chooses the CUDA row kernel and its launch shape. Every plan gives the same bits, so the choice
// is only ever about speed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/rows.h"
#include "plan/row_variants.h"

namespace fused_norm {

struct RowProblem {
  int64_t rows = 0;
  int64_t width = 0;
  Access access = Access::kAligned;
  int element_size = 0;          // of the first operand
  int streams = 1;               // operands that are read once per row
  int most_streams = 1;          // that the operation can have
  int dense_outputs = 0;         // all of them, if each is contiguous and aligned as a whole
  bool across = false;           // see runs_across; of the first operand
  bool result_across = false;    // and of the result
  bool general = false;          // no special form of the operation matches
  bool heavy = false;            // the operation's kernels all need the registers of general ones
  bool grouped = false;          // groups of columns are reduced, each within a warp
  bool wide_parameters = false;  // which only Access::kAligned and Access::kMixed can read
};

struct DeviceFacts {
  int multiprocessors = 0;
  bool hopper = false;              // the code that runs on it was compiled for sm_90 or later
  int max_cluster = 1;              // blocks
  bool warpgroup_products = false;  // and for sm_90a, which the fused GEMM kernels need
  double bytes_per_clock = 12.8;    // of memory bandwidth, for each multiprocessor; an H100's
  bool bfloat16_products = false;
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
  int slabs = 0;           // outputs that leave a block in one piece, of this size
  int slab_bytes = 0;

  Scope scope() const {
    if (across) return Scope::kAcross;
    if (cluster > 1) return Scope::kCluster;
    return threads > kWarpSize ? Scope::kBlock : Scope::kWarp;
  }
};

// The cheapest access that serves every operand, if those in `wide` may be float32.
Access classify(const Rows& rows, Features wide = {});

// Whether the operands among `parameters` are float32, beside a first one of half precision.
bool are_wide(const Rows& rows, Features parameters);

// Whether the operand's neighbouring rows are closer in memory than its neighbouring columns.
bool runs_across(const Rows& rows, int slot);

// The first `streams` operands are those that are read once per row.
RowProblem describe_problem(const Rows& rows, int streams, Features parameters);

// How many of the slots from `first` on are present, or 0 if one is not dense and aligned.
int count_dense_outputs(const Rows& rows, int first, int slots);

// Tests and tuning runs fix parts of the plan; the rest is derived.
struct PlanRequest {
  std::optional<Access> access;  // raised to the problem's own if that is more general
  std::optional<bool> streaming;
  std::optional<int> across;  // rows to a block; 0 for the other scopes
  std::optional<int> vectors;
  std::optional<int> cluster;
  std::optional<int> block;  // threads, where rows share a block or stream
  std::optional<int> prefetch_rows;
  std::optional<bool> staged;  // where that is possible
};

// Throws std::invalid_argument if no kernel can run the problem as requested.
RowPlan plan_rows(const RowProblem& problem, const DeviceFacts& device, const PlanRequest& request);

std::string to_string(const RowPlan& plan);

}  // namespace fused_norm
