// Narrow rows that end between sectors would be written in pieces of sectors, each of which costs
// as much as a whole one and more. A block instead assembles its rows in shared memory, and the
// copy engine writes them as one slab.
#pragma once

#include "cuda/ptx.cuh"
#include "cuda/tile.cuh"

namespace fused_norm::cuda {

// The operation's outputs are Op::kOutputs slots from Op::kResult on, dense and aligned.
template <class Op>
class Slabs {
 public:
  // A last block with fewer rows writes them directly.
  FN_KERNEL Slabs(const Rows& rows, int slab_bytes)
      : rows_(rows), bytes_((block_of_rows() + 1) * blockDim.y <= rows.count ? slab_bytes : 0) {}

  FN_KERNEL void redirect(Span& span, int element_size) const {
    span.route = ptx::Route::kGeneric;
    if (bytes_ == 0) return;
    const int row_bytes = static_cast<int>(rows_.width) * element_size;
    span.staged = slab(0) + threadIdx.y * row_bytes;
    span.slab_bytes = bytes_;
  }

  FN_KERNEL void write(Features features) const {
    if (bytes_ == 0) return;
    ptx::publish_to_copy_engine();
    __syncthreads();
    if (threadIdx.x != 0 || threadIdx.y != 0) return;
#pragma unroll
    for (int slot = Op::kResult; slot < Op::kResult + Op::kOutputs; ++slot) {
      if (!features.has(slot)) continue;
      ptx::copy_to_global(rows_.operand[slot].data + uint64_t{block_of_rows()} * bytes_, slab(slot),
                          bytes_);
    }
    ptx::finish_copies();
  }

 private:
  FN_KERNEL std::byte* slab(int slot) const {
    extern __shared__ __align__(128) std::byte slabs[];
    return slabs + (slot - Op::kResult) * bytes_;
  }

  const Rows& rows_;
  int bytes_;
};

}  // namespace fused_norm::cuda
