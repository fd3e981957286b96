// The threads that share a row, and how they reduce over it.
//
// Every plan adds in one order: four consecutive elements in sequence, then those sums pairwise,
// neighbours first, as a binary tree over the column index. Vectors, lanes, warps, blocks and
// tiles only decide who evaluates which level. That is why a row's bits depend neither on the
// plan nor on what chose it: batch size, alignment or strides.
#pragma once

#include "cuda/ptx.cuh"
#include "cuda/tile.cuh"
#include "rows/plan/row_variants.h"

namespace fused_norm::cuda {

inline constexpr int kLeafLength = 4;

template <class Reduction, int kCount, class Real>
FN_KERNEL Real merge_pairwise(const Real* values) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    return Reduction::merge(merge_pairwise<Reduction, kCount / 2>(values),
                            merge_pairwise<Reduction, kCount / 2>(values + kCount / 2));
  }
}

// Merges across the lanes whose numbers differ in the bits from `from` up to, not including, `to`.
template <class Reduction, int kMost = kWarpSize, class Real>
FN_KERNEL Real merge_lanes(Real value, int from, int to) {
#pragma unroll
  for (int bit = 1; bit < kMost; bit *= 2) {
    if (bit >= to) break;
    if (bit >= from) value = Reduction::merge(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

// Of a lane's k-th vector, leaving out the elements from `valid` on.
template <class Reduction, class Io, class Real = typename Io::Real>
FN_KERNEL Real reduce_vector(const typename Io::Tile& tile, int k, int valid) {
  constexpr int kLeaves = Io::kLength / kLeafLength;
  Real leaves[kLeaves];
#pragma unroll
  for (int i = 0; i < Io::kLength; ++i) {
    Real& leaf = leaves[i / kLeafLength];
    if (i % kLeafLength == 0) leaf = Reduction::identity;
    if (i < valid) leaf = Reduction::add(leaf, tile.at[k * Io::kLength + i]);
  }
  return merge_pairwise<Reduction, kLeaves>(leaves);
}

// Of each of a lane's vectors, and padded to a power of two.
template <class Reduction, class Io, class Real = typename Io::Real>
FN_KERNEL auto reduce_vectors(const Io& io, const typename Io::Tile& tile) {
  constexpr int kVectors = Io::kVectors;
  const Span& span = io.span;
  Tile<Real, kVectors == 3 ? 4 : kVectors> branches(Reduction::identity);
  Real* partial = branches.at;
  if (Io::kWholeVectors || span.count % Io::kLength == 0) {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const Real whole = reduce_vector<Reduction, Io>(tile, k, Io::kLength);
      partial[k] = io.column(k * Io::kLength) < span.count ? whole : Reduction::identity;
    }
  } else {
    const int count = ptx::pinned(span.count);
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      partial[k] = reduce_vector<Reduction, Io>(tile, k, count - io.column(k * Io::kLength));
    }
  }
  return branches;
}

// The reduction of the span that `io` covers, in each of its lanes.
template <class Reduction, class Io, class Real = typename Io::Real>
FN_KERNEL Real reduce_span(const Io& io, const typename Io::Tile& tile) {
  const Span& span = io.span;
  auto branches = reduce_vectors<Reduction>(io, tile);
  constexpr int kBranches = sizeof(branches) / sizeof(Real);
  Real* partial = branches.at;
  // Lanes are lower in the tree than a lane's own vectors. To spare a butterfly for each vector,
  // the first levels also deal the vectors out: lane l goes on with vector l % kBranches.
#pragma unroll
  for (int bit = 1; bit < kBranches; bit *= 2) {
    const bool upper = span.lane & bit;
#pragma unroll
    for (int k = 0; k < kBranches / bit / 2; ++k) {
      const Real kept = upper ? partial[2 * k + 1] : partial[2 * k];
      const Real given = upper ? partial[2 * k] : partial[2 * k + 1];
      partial[k] = Reduction::merge(kept, __shfl_xor_sync(kAllLanes, given, bit));
    }
  }
  return merge_lanes<Reduction>(merge_lanes<Reduction>(partial[0], kBranches, span.lanes), 1,
                                kBranches);
}

// For each of a lane's vectors, the reduction of the group of `size` columns that it lies in. That
// is a power of two, from a vector to the span, and divides the row.
template <class Reduction, class Io, class Real = typename Io::Real>
FN_KERNEL Tile<Real, Io::kVectors> reduce_groups(const Io& io, const typename Io::Tile& tile,
                                                 int size) {
  const int vectors = size / Io::kLength;
  auto groups = Tile<Real, Io::kVectors>::generate([&](int k) {
    return merge_lanes<Reduction>(reduce_vector<Reduction, Io>(tile, k, Io::kLength), 1,
                                  min(vectors, io.span.lanes));
  });
#pragma unroll
  for (int bit = 1; bit < Io::kVectors; bit *= 2) {
    if (bit * io.span.lanes >= vectors) break;
#pragma unroll
    for (int k = 0; k + bit < Io::kVectors; ++k) {
      if ((k & bit) != 0) continue;
      groups.at[k] = groups.at[k + bit] = Reduction::merge(groups.at[k], groups.at[k + bit]);
    }
  }
  return groups;
}

// The barriers on which a cluster's blocks await each other's values, used in turns.
struct Arrivals {
  uint64_t sets[2];

  FN_KERNEL void initialize() {
    ptx::mbarrier_init(&sets[0], 1);
    ptx::mbarrier_init(&sets[1], 1);
    ptx::publish_mbarriers();
  }

  // A call of ptx::cluster_wait comes between this and the first exchange.
  FN_KERNEL void open(bool first_thread) {
    if (first_thread) initialize();
    __syncwarp();
    ptx::cluster_arrive();
  }
};

// Block x and thread y number the row. Thread x, and block y within a cluster, divide it.
template <class Real, Scope kScope>
class Team {
  static constexpr bool kInWarp = kScope == Scope::kWarp;
  static constexpr bool kManyBlocks = kScope == Scope::kCluster || kScope == Scope::kBlockOrCluster;
  static constexpr int kMaxWarps = kManyBlocks ? kMaxWarpsPerRow : kWarpSize;
  // Each lane merges this many warps' results itself, which is quicker than three shuffles.
  static constexpr int kPerLane = kMaxWarpsPerRow / kWarpSize;

 public:
  // Exchanges alternate between two sets of slots. A warp that fills a set again has passed the
  // exchange in between, which every warp entered only after reading that set.
  struct Shared {
    alignas(16) Real slots[2][kMaxWarps];
    Arrivals arrivals;
  };

  FN_KERNEL explicit Team(Shared& shared) : shared_(shared) {
    if (in_cluster()) shared.arrivals.open(threadIdx.x == 0);
  }

  // Precedes the first reduction.
  FN_KERNEL void assemble() const {
    if (in_cluster()) ptx::cluster_wait();
  }

  static FN_KERNEL uint32_t row() {
    return kInWarp ? block_of_rows() * blockDim.y + threadIdx.y : block_of_rows();
  }
  static FN_KERNEL bool has_row(uint32_t rows) { return !kInWarp || row() < rows; }
  static FN_KERNEL int threads() { return kManyBlocks ? gridDim.y * blockDim.x : blockDim.x; }
  static FN_KERNEL uint32_t thread() {
    return kManyBlocks ? blockIdx.y * blockDim.x + threadIdx.x : threadIdx.x;
  }
  static FN_KERNEL int lanes() { return kInWarp ? blockDim.x : kWarpSize; }
  static FN_KERNEL int lane() { return threadIdx.x % kWarpSize; }
  static FN_KERNEL int span() { return kInWarp ? 0 : thread() / kWarpSize; }

  // `condition` is the same throughout a row. Rows that share a warp shuffle together, so they
  // must also loop together.
  static FN_KERNEL bool any(bool condition) { return __any_sync(kAllLanes, condition); }

  // Over the tiles that the team's threads hold, in every one of them.
  template <class Reduction, class Io>
  FN_KERNEL Real reduce(const Io& io, const typename Io::Tile& tile) {
    return merge_warps<Reduction>(reduce_span<Reduction>(io, tile));
  }

 private:
  static FN_KERNEL bool in_cluster() {
    return kScope == Scope::kCluster || (kManyBlocks && ptx::kHopper && gridDim.y > 1);
  }

  template <class Reduction>
  FN_KERNEL Real merge_warps(Real value) {
    if constexpr (kInWarp) return value;
    const uint32_t warps = static_cast<uint32_t>(threads()) / kWarpSize;
    const int readers = 1 << (32 - __clz((warps - 1) / kPerLane));
    const int first = (lane() & (readers - 1)) * kPerLane;
    const int filled = warps - first;

    const int set = exchanges_ % 2;
    Real* slots = shared_.slots[set];
    if (in_cluster()) {
      uint64_t* arrived = &shared_.arrivals.sets[set];
      if (threadIdx.x == 0) ptx::mbarrier_expect(arrived, warps * sizeof(Real));
      if (lane() < gridDim.y) ptx::send(&slots[span()], value, arrived, lane());
      ptx::mbarrier_wait(arrived, exchanges_ / 2 % 2);
    } else {
      if (lane() == 0) slots[span()] = value;
      __syncthreads();
    }
    ++exchanges_;

    struct alignas(16) Group {
      Real at[kPerLane];
    };
    Group group = *reinterpret_cast<const Group*>(slots + first);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (i >= filled) group.at[i] = Reduction::identity;
    }
    return merge_lanes<Reduction, kMaxWarps / kPerLane>(
        merge_pairwise<Reduction, kPerLane>(group.at), 1, readers);
  }

  Shared& shared_;
  uint32_t exchanges_ = 0;
};

}  // namespace fused_norm::cuda
