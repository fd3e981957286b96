// Divides linear layers that read a few rows among blocks, warps and stages.
#pragma once

#include "gemm/plan/gemm_plan.h"

namespace fused_norm {

inline constexpr int kMaxDecodeRows = 64;
inline constexpr int kDecodeWarps = 8;
inline constexpr int kDecodeThreads = kDecodeWarps * kWarpSize;
inline constexpr int kGroupColumns = 8;  // of one tensor-core instruction
inline constexpr int kMinGroups = 2;     // of a warp
inline constexpr int kMaxGroups = 4;
inline constexpr int kMaxTileColumns = kMaxGroups * kGroupColumns;
inline constexpr int kStep = 64;  // of k, which a warp copies and multiplies at a time
inline constexpr int kStepBytes = 2 * kStep;
inline constexpr int kGroupBytes = kGroupColumns * kStepBytes;
inline constexpr int kSpanColumns = kWarpSize * kVectorBytes / 2;

// The warps that normalise a row together, and the vectors that each lane has of it.
struct NormTeam {
  static constexpr int kMaxVectors = 4;
  static constexpr int kMaxVectorsInPrologue = 2;
  static constexpr int kMaxWidth = kDecodeWarps * kMaxVectors * kSpanColumns;

  // For so many rows in one block.
  static NormTeam of(int rows, int width);

  int warps = 1;
  int vectors = 1;
};

struct DecodeProblem {
  int m = 0;
  int n = 0;  // see Decode::columns
  int k = 0;
  bool normalizes = false;  // in the prologue
};

// A warp multiplies its block's rows by a *tile* of `groups` groups of columns, over one of
// `splits` interleaved parts of k. A block has all the splits of its tiles. Only `splits` bears on
// the order of a sum, and it does not depend on m; so a row's bits are the same in any batch.
struct DecodePlan {
  int splits = kDecodeWarps;
  int groups = kMinGroups;
  int warps = kDecodeWarps;
  int rows = 0;  // of a block
  int column_blocks = 0;
  int steps = 0;       // of each warp
  int step_depth = 0;  // of k, in all splits together
  int stages = 0;      // steps that the ring in shared memory holds
  // The next kernel may start when this step frees its stage, or at once if it is negative.
  int trigger_step = -1;
  // Before its wait, each of the first blocks has at most `window` stages on their way.
  int paced_blocks = 0;
  int window = 0;
  NormTeam team;
  // Each stage has its weights and then its part of the input; with a norm, all of the input comes
  // after the ring instead. At the end the partial sums overwrite both, as [splits, rows, pitch].
  int stage_bytes = 0;
  int input_offset = 0;
  int shared_bytes = 0;
  // Exponents of `splits`, and of a block's columns.
  int split_bits = 0;
  int column_bits = 0;

  FN_HOST_DEVICE int threads() const { return warps * kWarpSize; }
  // In floats. The padding spreads the rows that a warp writes together over the banks.
  FN_HOST_DEVICE int sums_pitch() const { return (1 << column_bits) + kGroupColumns; }
};

// Every block repeats the norm, so for more work a kernel of its own is faster.
bool normalizes_in_prologue(int64_t m, int64_t k);

// A block may have `shared_limit` bytes. A request's `slices` are the splits, and its `m_blocks`
// divide the rows.
DecodePlan plan_decode(const DecodeProblem& problem, int multiprocessors, int shared_limit,
                       const GemmRequest& request);

}  // namespace fused_norm
