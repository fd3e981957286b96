// Copies an operand whose rows run across memory to one whose rows are contiguous.
#pragma once

#include "rows/rows.h"

namespace fused_norm::cuda {

// The two slots have one dtype, of 2 or 4 bytes. A block moves kRows x kWords words.
struct Transposition {
  static constexpr int kThreads = 256;
  static constexpr int kRows = 64;
  static constexpr int kWords = 64;

  int source;
  int target;
  Extent row_tiles;
  Rows rows;
};

// It takes a Transposition.
const void* transpose_kernel_for(int element_size);

}  // namespace fused_norm::cuda
