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
  // while the kernels before this one still run.
  bool constant_weights = false;
  DecodePlan plan;

  // The layers side by side, each in whole tiles.
  int columns() const {
    const int width = 2 * ceil_div(gemm.layer[0].n, kGroupColumns) * kGroupColumns;
    return gemm.gated ? width : gemm.columns<kMaxTileColumns>();
  }

  // A gate's columns alternate with those that it multiplies, in runs that one copy brings.
  FN_HOST_DEVICE int gate_run() const { return gemm.weights_along_n ? kGroupColumns : 1; }

  FN_HOST_DEVICE Linear::Place place(int column) const {
    if (!gemm.gated) return gemm.place<kMaxTileColumns>(column);
    const int run = gate_run();
    return {(column & run) != 0 ? 1 : 0, (column >> 1 & -run) | (column & (run - 1))};
  }
};

}  // namespace fused_norm
