// An RMSNorm (QK-norm) and RoPE of each attention head, as the kernels see them.
#pragma once

#include "gemm/linear.h"
#include "rows/rows.h"

namespace fused_norm {

// Heads are half precision, and the tables and weights have that dtype or float32. All are whole,
// contiguous vectors of 16 bytes.
struct AttentionHeads {
  enum Feature : int { kInput, kResult, kWeight, kCos, kSin, kNormalizes = kMaxOperands };
  static constexpr int kLaneColumns = 16;

  // Whether a power of two of a warp's lanes holds a head, and each turns all its columns or none.
  static constexpr bool fit_lanes(int64_t size, int64_t pairs) {
    return size >= kLaneColumns && size <= 256 && (size & (size - 1)) == 0 &&
           pairs % (kLaneColumns / 2) == 0;
  }

  struct Layer {
    int pairs = 0;
    // A GEMM's epilogue has a row for each token, and no kInput or kResult. A pass of its own has a
    // row for each head.
    Rows rows;
  };

  int size = 0;
  bool interleaved = false;
  bool rounds_before_weight = false;
  float eps = 0;
  float inverse_size = 0;
  float weight_offset = 0;
  Layer layer[Linear::kMaxLayers];
};

}  // namespace fused_norm
