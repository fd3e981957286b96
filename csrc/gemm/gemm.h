// A batch of GEMMs whose rows are logits, as the fused GEMM kernels see it.
#pragma once

#include "rows/ops/log_prob.h"
#include "rows/rows.h"

namespace fused_norm {

// What a softmax's kernel can do to its logits, each with those before it. They cost registers even
// where they go unused.
enum class Extras : uint8_t { kNone, kBiasAndMask, kCap };

struct Gemm {
  enum Slot : int {
    kA,  // [m, k]
    kB,  // [n, k]
    kResult,
    kBias,
    kMask,
    kMaximum = kFirstStatistic,
    kLogSumExp,
    kTotals,  // for kRescale: after each tile, those of its slice so far
  };

  int m = 0;
  int n = 0;
  int k = 0;
  // Logits are scale * x + bias, where x is the accumulator or, for a soft cap, the tanh of
  // before_tanh times it. A head has a formula of its own.
  float scale = 1;
  float before_tanh = 0;
  bool log = false;
  bool causal = false;
  float empty_divisor = 0;  // see divisor_for

  // Each "row" of `batch` is the first row of one matrix; `row_step` leads to the others.
  Rows batch;
  int64_t row_step[kMaxOperands] = {};

  FN_HOST_DEVICE bool has(int slot) const { return batch.features.has(slot); }
  Extras extras() const {
    if (before_tanh != 0) return Extras::kCap;
    return has(kBias) || has(kMask) ? Extras::kBiasAndMask : Extras::kNone;
  }
  // Whether a or b runs along k in memory. If not, it runs along its other dimension.
  FN_HOST_DEVICE bool k_major(int slot) const { return batch.column_step[slot] == 2; }
  // Whether TMA can write the result.
  FN_HOST_DEVICE bool has_aligned_result() const {
    return batch.column_step[kResult] == 2 && n % 8 == 0;
  }
};

// From what GemmKind::kRescale first writes to the result. All arrays are contiguous.
struct RescalePass {
  static constexpr int kColumnsPerWarp = 1024;

  std::byte* result;
  const Totals* totals;  // [rows, tiles]
  float* maxima;         // these two may be null
  float* log_sum_exps;
  uint32_t rows;
  uint32_t warps_per_row;
  int n;
  int tiles;
  int tiles_per_slice;
  bool log;
  float empty_divisor;
};

}  // namespace fused_norm
