// Linear layers that read 1 to 64 rows, as the decode kernel sees them.
#pragma once

#include "gemm/linear.h"
#include "gemm/plan/decode_plan.h"

namespace fused_norm {

// Of sizes and strides, so that columns and offsets within a row are 32 bits wide.
inline constexpr int kMaxDecodeExtent = 1 << 28;

// Its parameters have the input's dtype, are aligned, and may be null.
struct NormPrologue {
  bool present = false;
  bool centered = false;
  const std::byte* weight = nullptr;
  const std::byte* bias = nullptr;
  float eps = 0;
  float weight_offset = 0;
  float inverse_width = 0;
};

// Here a layer's n is any number, and only the input and the weights are aligned.
struct Decode {
  Linear gemm;
  NormPrologue norm;
  // The caller knows that an earlier decode kernel on the stream ran after the last write to the
  // weights and the norm's parameters, and that it was not told so itself. They are then loaded
  // while the kernels before this one still run; otherwise they are only requested from L2.
  bool constant_weights = false;
  DecodePlan plan;
};

}  // namespace fused_norm
