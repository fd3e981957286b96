// The team for rows that run across memory. A warp's lanes take neighbouring rows, so that they
// access neighbouring elements, and each thread is a span of its own.
#pragma once

#include "rows/cuda/team.cuh"

namespace fused_norm::cuda {

// Block x and thread x number the row. Thread y, and block y within a cluster, divide it.
template <class Real>
class Team<Real, Scope::kAcross> {
 public:
  // Used in turns, as by the other teams. Each holds a value of every row for each source.
  struct Shared {
    Real warps[2][kMaxAcrossThreads];
    Real blocks[2][kMaxAcrossThreads];
    Arrivals arrivals;
  };

  FN_KERNEL explicit Team(Shared& shared) : shared_(shared) {
    if (in_cluster()) shared.arrivals.open(in_block() == 0);
  }
  FN_KERNEL void assemble() const {
    if (in_cluster()) ptx::cluster_wait();
  }

  static FN_KERNEL uint32_t row() { return block_of_rows() * blockDim.x + threadIdx.x; }
  static FN_KERNEL bool has_row(uint32_t rows) { return row() < rows; }
  static FN_KERNEL int threads() { return gridDim.y * blockDim.y; }
  static FN_KERNEL uint32_t thread() { return blockIdx.y * blockDim.y + threadIdx.y; }
  static FN_KERNEL int lanes() { return 1; }
  static FN_KERNEL int lane() { return 0; }
  static FN_KERNEL int span() { return thread(); }

  // A block's rows pass its barriers together, so they must also loop together.
  static FN_KERNEL bool any(bool condition) { return __syncthreads_or(condition); }

  template <class Reduction, class Io>
  FN_KERNEL Real reduce(const Io& io, const typename Io::Tile& tile) {
    Real value = merge_pairwise<Reduction, Io::kVectors>(reduce_vectors<Reduction>(io, tile).at);
    const uint32_t rows = blockDim.x;
    value = merge_lanes<Reduction>(value, rows, kWarpSize);
    const uint32_t turn = exchanges_++;
    // Threads whose rows differ or whose values have been merged: a power of two.
    const uint32_t together = max(rows, kWarpSize);
    const int shift = 31 - __clz(together);
    if (const int sources = rows * blockDim.y >> shift; sources > 1) {
      Real* slots = shared_.warps[turn % 2] + threadIdx.x;
      if ((in_block() & (together - 1)) < rows) slots[(in_block() >> shift) * rows] = value;
      __syncthreads();
      value = merge_sources<Reduction>(slots, sources);
    }
    if (in_cluster()) {
      Real* slots = shared_.blocks[turn % 2] + threadIdx.x;
      uint64_t* arrived = &shared_.arrivals.sets[turn % 2];
      if (in_block() == 0) ptx::mbarrier_expect(arrived, gridDim.y * rows * sizeof(Real));
      if (threadIdx.y < gridDim.y)
        ptx::send(slots + blockIdx.y * rows, value, arrived, threadIdx.y);
      ptx::mbarrier_wait(arrived, turn / 2 % 2);
      value = merge_sources<Reduction>(slots, gridDim.y);
    }
    return value;
  }

 private:
  static FN_KERNEL bool in_cluster() { return ptx::kHopper && gridDim.y > 1; }
  static FN_KERNEL uint32_t in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

  // Of the `count` values, at least one, that this thread's row has from `slots` on.
  template <class Reduction, int kMost = kMaxAcrossThreads / kWarpSize>
  static FN_KERNEL Real merge_sources(const Real* slots, int count) {
    if constexpr (kMost == 1) {
      return *slots;
    } else {
      const Real first = merge_sources<Reduction, kMost / 2>(slots, count);
      if (count <= kMost / 2) return first;
      return Reduction::merge(first, merge_sources<Reduction, kMost / 2>(
                                         slots + kMost / 2 * blockDim.x, count - kMost / 2));
    }
  }

  Shared& shared_;
  uint32_t exchanges_ = 0;
};

}  // namespace fused_norm::cuda
