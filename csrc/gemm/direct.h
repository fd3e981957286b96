// A GEMM so small or so flat that its time is latency, or one pass over `b`. Its operands go
// directly from global memory to registers, so it has no pipeline to fill.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace fused_norm {

// result = a @ b in float32, for each matrix of a batch. Steps are in bytes. The rows of `a` and
// the columns of `b` are whole, aligned vectors along k, and the result's rows are contiguous.
struct DirectGemm {
  struct Matrices {
    std::byte* data;
    int64_t batch_step;
    int64_t step;
  };

  Matrices a;
  Matrices b;
  Matrices result;
  int m;
  int n;
  int k_bytes;
};

// What a warp computes: one or two fragments, side by side. Larger tiles are slower than cuBLAS
// wherever they beat these.
struct DirectTile {
  static constexpr int kFragmentColumns = 8;
  static constexpr int kMaxFragments = 2;
  static constexpr int kMaxWarps = 16;  // of a block

  int fragments;

  static constexpr int rows(int element_size) { return element_size == 2 ? 16 : 4; }
  constexpr int columns() const { return fragments * kFragmentColumns; }
  // The bytes of k that a warp loads at once.
  constexpr int chunk_bytes() const { return 256 / fragments; }
};

namespace cuda {

// It takes a DirectGemm. Threads x are a warp, y divide k, and z take neighbouring tiles; blocks
// x, y and z number the columns, the rows and the batch.
const void* direct_kernel_for(DType dtype, DirectTile tile);

}  // namespace cuda
}  // namespace fused_norm
