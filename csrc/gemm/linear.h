// Linear layers that read one input, with the work after them, as the kernel sees them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "gemm/plan/gemm_plan.h"

namespace fused_norm {

enum class Activation : uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu };

// Contiguous rows of half-precision elements, which start at multiples of 16 bytes.
struct AlignedRows {
  std::byte* data = nullptr;
  int64_t step = 0;  // bytes
};

struct Linear {
  static constexpr int kMaxLayers = 3;

  struct Layer {
    AlignedRows weight;  // [n, k]
    AlignedRows result;  // [m, n]
    const std::byte* bias = nullptr;
    int n = 0;
  };
  // Where a box of 64 of the GEMM's columns lies. It may lie beyond its layer's end.
  struct Place {
    int layer;
    int column;
  };

  int m = 0;
  int k = 0;
  DType dtype{};
  Activation activation = Activation::kNone;
  bool has_bias = false;         // in any layer
  bool gated = false;            // then the first layer's result is activation(first) * second
  bool weights_along_n = false;  // then each is [k, n], as in GPT-2's Conv1D
  int layers = 0;
  Layer layer[kMaxLayers];
  AlignedRows input;
  AlignedRows skip;  // for a single layer; may be null

  // The GEMM's n: the layers side by side in whole boxes, or in narrower groups.
  template <int kWidth = kBox>
  int columns() const {
    int sum = 0;
    for (int i = 0; i < layers; ++i) sum += ceil_div(layer[i].n, kWidth) * kWidth;
    return sum;
  }

  // A gate's boxes alternate with those that it multiplies, so one thread holds both factors.
  template <int kWidth = kBox>
  FN_HOST_DEVICE Place place(int column) const {
    if (gated) return {column / kWidth % 2, column / (2 * kWidth) * kWidth};
    int index = 0;
#pragma unroll
    for (int i = 0; i < kMaxLayers - 1; ++i) {
      const int width = ceil_div(layer[i].n, kWidth) * kWidth;
      if (index != i || i + 1 == layers || column < width) continue;
      column -= width;
      ++index;
    }
    return {index, column};
  }
};

// A norm of the rows of linear + skip. Its parameters have the rows' dtype, and may be null.
struct SumNorm {
  static constexpr int kSlotWords = 2;

  AlignedRows result;
  const std::byte* weight = nullptr;
  const std::byte* bias = nullptr;
  float eps = 0;
  float weight_offset = 0;
  bool centered = false;
  bool rounds_before_weight = false;
  double inverse_width = 0;
  // See RowExchange. Neither array needs initial values.
  uint64_t* slots = nullptr;  // [slices, slot_rows]
  int slot_rows = 0;          // of whole blocks
  uint64_t* flags = nullptr;  // [warps of the launch, slices]
  uint64_t greeting = 0;
};

}  // namespace fused_norm
