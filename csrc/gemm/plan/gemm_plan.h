// Chooses how a GEMM and its softmax are computed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/arithmetic.h"
#include "rows/plan/row_plan.h"

namespace fused_norm {

// Operands reach shared memory in boxes of 64 x 64 half-precision elements. A warpgroup, or
// group, multiplies one box of `a`, 64 rows, by a tile of `b`.
inline constexpr int kBox = 64;
inline constexpr int kBoxBytes = kBox * kBox * 2;
inline constexpr int kGroupThreads = 128;
inline constexpr int kWarpRows = 16;
inline constexpr int kStagingBytes = kWarpRows * kBox * 2;  // a buffer on the way to the result
inline constexpr int kMaxBuffers = 2;
inline constexpr int kSliceTile = 256;  // columns, of kReduce and kRescale
inline constexpr int kMaxGemmCluster = 8;
inline constexpr int64_t kMaxGemmExtent = int64_t{1} << 30;
inline constexpr int kMaxStages = 8;
inline constexpr int kBarrierBytes = (2 * kMaxStages + 1) * 8;
inline constexpr int kMaxSharedBytes = 227 * 1024;

enum class GemmKind : uint8_t {
  // cuBLAS or the CPU's GEMM into memory, then the row kernel. For a softmax that memory is a
  // bounded float32 workspace.
  kWorkspace,
  kSinglePass,  // a row's logits stay in the registers of a block or a cluster
  kRecompute,   // the GEMM is computed for the statistics, and again for the result
  kReduce,      // a few numbers for each slice of a row; see Head
  kRescale,  // the result first holds values relative to partial maxima, and a second pass follows
  kLinear,   // no softmax; see Linear
  kDecode,   // the same for a few rows; see DecodePlan
};

struct GemmProblem {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool fusable = false;  // half-precision operands, on a device that runs the fused kernels
  bool log_prob = false;
  bool aligned = true;  // the operands suit cuBLAS's fast kernels
  bool half_result = false;
  bool copied = false;  // a fused plan would first copy an operand
  // Of a head.
  bool many_steps = false;  // the workspace would take several launches more
  int max_slices = 1 << 30;
  // Of the direct GEMM, if that would fill the workspace.
  std::optional<double> direct_time;
};

struct GemmPlan {
  GemmKind kind = GemmKind::kWorkspace;
  int tile = 128;  // columns
  int groups = 2;  // per block
  int stages = 1;
  int buffers = 0;  // for each warp
  // Blocks of a cluster that divide n, or that share b for different rows.
  int n_blocks = 1;
  int m_blocks = 1;
  // See TileScheduler.
  int slices = 1;  // parts of n
  int tiles_per_slice = 1;
  int band = 1;  // row blocks that run together, so that their `a` stays in L2
  int64_t workspace_bytes = 0;

  FN_HOST_DEVICE int rows() const { return groups * kBox; }
  FN_HOST_DEVICE int cluster() const { return n_blocks * m_blocks; }
  FN_HOST_DEVICE int warps() const { return groups * kGroupThreads / kWarpSize; }
  FN_HOST_DEVICE int row_blocks(int m) const { return ceil_div(m, rows() * m_blocks) * m_blocks; }

  // Shared memory holds all of `a` (kRecompute), the stages, each warp's buffers and its slots for
  // the totals of other blocks, and last the mainloop's barriers.
  FN_HOST_DEVICE int resident_bytes(int k) const {
    return kind == GemmKind::kRecompute ? groups * ceil_div(k, kBox) * kBoxBytes : 0;
  }
  static FN_HOST_DEVICE int stage_bytes(int columns, int boxes_of_a) {
    return (boxes_of_a + columns / kBox) * kBoxBytes;
  }
  FN_HOST_DEVICE int staging_offset(int k) const {
    return resident_bytes(k) +
           stages * stage_bytes(tile, kind == GemmKind::kRecompute ? 0 : groups);
  }
  FN_HOST_DEVICE int exchange_offset(int k) const {
    return staging_offset(k) + warps() * buffers * kStagingBytes;
  }
  FN_HOST_DEVICE int exchange_bytes() const {
    return n_blocks == 1 ? 0 : 16 + 2 * n_blocks * kWarpRows * 8;
  }
  FN_HOST_DEVICE int barriers_offset(int k) const {
    return exchange_offset(k) + warps() * exchange_bytes();
  }
  int shared_bytes(int k) const { return barriers_offset(k) + kBarrierBytes; }
};

// Tests and tuning runs fix parts of the plan; the rest is derived.
struct GemmRequest {
  std::optional<GemmKind> kind;
  std::optional<int> tile;
  std::optional<int> groups;
  std::optional<int> stages;
  std::optional<int> buffers;
  std::optional<int> m_blocks;
  std::optional<int> slices;
  std::optional<int> band;
  std::optional<int64_t> workspace_bytes;
};

// Throws std::invalid_argument if no kernel can run the problem as requested.
GemmPlan plan_gemm(const GemmProblem& problem, const DeviceFacts& device,
                   const GemmRequest& request);

std::string to_string(const GemmPlan& plan);

}  // namespace fused_norm
