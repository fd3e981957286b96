// Neighbouring rows, which a thread takes together.
#pragma once

#include <algorithm>

#include "rows/cpu/io.h"
#include "rows/cpu/kernels.h"

namespace fused_norm::cpu::CPU_CAPABILITY {

// The rows follow each other in the innermost leading dimension, so addresses only take steps.
struct Block {
  static constexpr int kMostRows = 16;

  // How many rows share kBlockBytes, and the distance between them there.
  static int64_t pitch_for(int64_t width) {
    return ceil_div(width, Tile<float>::size()) * Tile<float>::size();
  }
  static int rows_for(int64_t width) {
    return std::clamp<int64_t>(kBlockBytes / sizeof(float) / pitch_for(width), 1, kMostRows);
  }

  // From row `begin` on, at most `most`. Only the slots in `present` get a start.
  Block(const Rows& rows, Features present, uint32_t begin, uint32_t most)
      : first(rows.locate(begin)),
        count(static_cast<int>(std::min(most, rows.extent[0].size - first.at[0]))) {
#pragma GCC unroll 16
    for (int slot = 0; slot < kFirstStatistic; ++slot)
      starts[slot] = present.has(slot) ? rows.address(slot, first) : nullptr;
  }

  Position first;
  int count;
  RowStarts starts;
};

}  // namespace fused_norm::cpu::CPU_CAPABILITY
