// Chooses the CUDA row kernel and its launch shape. Every plan gives the same bits, so the choice
// is only ever about speed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/rows.h"

namespace fused_norm {

inline constexpr int kWarpSize = 32;
// What 64K registers allow at the 80 a thread of the largest resident kernel, and the 128 of the
// streaming ones.
inline constexpr int kMaxThreadsPerBlock = 768;
inline constexpr int kMaxStreamingThreads = 512;
inline constexpr int kMaxWarpsPerRow = 256;
inline constexpr int kMaxVectorsPerThread = 4;
inline constexpr int kVectorBytes = 16;
inline constexpr int kMixedVectorLength = 4;

// How a kernel reaches memory. Each kind also serves the problems of those before it.
enum class Access : uint8_t {
  kAligned,  // one dtype, and every row is whole 16-byte vectors
  kShifted,  // one dtype, and rows are contiguous
  kMixed,    // any dtypes but float64, any strides
  kDouble,   // anything, in float64 arithmetic
};

// Who shares a row: the lanes of a warp or of a part of one, a block, or a cluster of blocks.
enum class Scope : uint8_t { kWarp, kBlock, kCluster };

struct RowProblem {
  int64_t rows = 0;
  int64_t width = 0;
  Access access = Access::kAligned;
  int element_size = 0;   // of the first operand
  int streams = 1;        // operands that are read once per row
  int most_streams = 1;   // that the operation can have
  int dense_outputs = 0;  // all of them, if each is contiguous and aligned as a whole
  bool across = false;    // neighbouring rows are closer in memory than neighbouring columns
  bool general = false;   // no special form of the operation matches
  // The operation's kernels all need the registers of general ones, and none is Access::kShifted.
  bool heavy = false;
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
  int vectors = 1;         // per thread
  int threads = 1;         // per row and block: a power of two up to a warp, or whole warps
  int cluster = 1;         // blocks per row
  int rows_per_block = 1;  // more than one only if a row fits in a warp
  int prefetch_rows = -1;  // how far ahead each row prefetches one into L2; negative for never
  bool early_trigger = false;  // the next kernel may start before this one loads, not stores
  int slabs = 0;               // outputs that leave a block in one piece, of this size
  int slab_bytes = 0;

  Scope scope() const {
    if (cluster > 1) return Scope::kCluster;
    return threads > kWarpSize ? Scope::kBlock : Scope::kWarp;
  }
};

// Eight vectors of four elements fit a thread where an operation streams one operand. They keep
// the float32 logits of the largest vocabularies in registers.
constexpr int most_vectors(int vector_length, int streamed_inputs) {
  return vector_length == 4 && streamed_inputs == 1 ? 8 : kMaxVectorsPerThread;
}

// Three vectors a thread would leave a warp's span no whole branch of the reduction's tree.
constexpr bool has_kernel(int vectors, Scope scope) {
  return (vectors != 3 || scope == Scope::kWarp) && (vectors != 8 || scope == Scope::kCluster);
}

// Special forms are compiled only where they measured faster.
constexpr bool has_special_forms(bool aligned, int vectors, Scope scope) {
  if (vectors == 2 && scope == Scope::kCluster) return false;
  return aligned || vectors >= 4 || (vectors == 2 && scope == Scope::kWarp);
}

// A thread's registers. Spills cost a fifth of the bandwidth; the occupancy that 80 take, little.
constexpr int register_limit(bool streaming, bool aligned, int vectors, bool general) {
  if (streaming) return 128;
  return vectors < 3 || (aligned && !general) ? 64 : 80;
}

// The cheapest access that serves every operand.
Access classify(const Rows& rows);

// The first `streams` operands are those that are read once per row.
RowProblem describe_problem(const Rows& rows, int streams, bool general);

// How many of the slots from `first` on are present, or 0 if one is not dense and aligned.
int count_dense_outputs(const Rows& rows, int first, int slots);

// Tests and tuning runs fix parts of the plan; the rest is derived.
struct PlanRequest {
  std::optional<Access> access;  // raised to the problem's own if that is more general
  std::optional<bool> streaming;
  std::optional<int> vectors;
  std::optional<int> cluster;
  std::optional<int> block;  // threads, where rows share a block or stream
  std::optional<int> prefetch_rows;
  std::optional<bool> early_trigger;
  std::optional<bool> staged;  // where that is possible
};

// Throws std::invalid_argument if no kernel can run the problem as requested.
RowPlan plan_rows(const RowProblem& problem, const DeviceFacts& device, const PlanRequest& request);

std::string to_string(const RowPlan& plan);

}  // namespace fused_norm
