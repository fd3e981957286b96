// Divides linear layers that read a few rows among blocks, warps and stages.
#pragma once

#include "gemm/plan/gemm_plan.h"

namespace fused_norm {

inline constexpr int kMaxDecodeRows = 64;
inline constexpr int kDecodeWarps = 8;
inline constexpr int kDecodeThreads = kDecodeWarps * kWarpSize;
inline constexpr int kDecodeStages = 4;
inline constexpr int kGroupColumns = 8;  // of one tensor-core instruction
inline constexpr int kGroupsPerWarp = 4;
inline constexpr int kMaxTaskColumns = 128;
inline constexpr int kSumRows = 16;         // whose partial sums are added at a time
inline constexpr int kStep = 32;            // of k, which a warp multiplies at a time
inline constexpr int kPrologueVectors = 2;  // for each lane, at most
inline constexpr int kSpanColumns = kWarpSize * kVectorBytes / 2;

// Bytes between rows in shared memory. An odd count of vectors spreads eight rows over all banks.
FN_HOST_DEVICE constexpr int pitch_of(int elements) {
  return (2 * elements / kVectorBytes | 1) * kVectorBytes;
}

struct DecodeProblem {
  int m = 0;
  int n = 0;  // in whole groups; see Linear::columns
  int k = 0;
  bool gated = false;
  bool transposed = false;  // weights are [k, n] in memory
  bool normalizes = false;
  bool constant_weights = false;  // see Decode
};

// A task is all rows times `groups` groups of columns. Warps divide its k into `splits` interleaved
// parts, and its groups among the rest. These two fix the order of every sum, and do not depend on
// m; so a row's bits are the same in any batch.
struct DecodePlan {
  int groups = 1;
  int splits = kDecodeWarps;
  int tasks = 0;
  int blocks = 0;
  // A slab is one step of k for each split, and a stage is some slabs.
  int slabs = 0;  // of a task
  int slabs_per_stage = 0;
  int hinted_stages = 0;  // asked of L2 while the kernels before still run
  // With a norm: the warps that share a row, and the vectors that each lane has.
  int prologue_warps = 1;
  int prologue_vectors = 1;
  // Shared memory holds the stages, of whose slabs each has its weights and then its part of the
  // input; with a norm, all of the input instead; and last the warps' partial sums.
  int weight_pitch = 0;
  int input_pitch = 0;
  int slab_bytes = 0;
  int input_offset = 0;
  int sums_offset = 0;
  int shared_bytes = 0;

  FN_HOST_DEVICE int slab_depth() const { return splits * kStep; }
  // In floats. The padding spreads the rows that a warp writes together over the banks.
  FN_HOST_DEVICE int sums_pitch() const { return (groups | 1) * kGroupColumns; }
};

// Every block repeats the norm, so for more work a kernel of its own is faster.
bool normalizes_in_prologue(int64_t m, int64_t k);

// A block may have `shared_limit` bytes. Of a `request`, workspace_bytes bounds these further, and
// stages is the KiB to ask of L2.
DecodePlan plan_decode(const DecodeProblem& problem, int multiprocessors, int shared_limit,
                       const GemmRequest& request);

}  // namespace fused_norm
