// GemmKind::kOnce. A cluster's blocks divide a row's columns, and k as well if rows are few.
#pragma once

#include <cooperative_groups.h>

#include "cuda/gemm/fragment.cuh"
#include "cuda/gemm/pipeline.cuh"

namespace fused_norm::cuda {

template <int kTile, bool kOperands>
class Once {
  using Cluster = cooperative_groups::cluster_group;

 public:
  static FN_KERNEL void run(const GemmArguments& arguments, std::byte* shared) {
    const Gemm& gemm = arguments.gemm;
    const GemmPlan& plan = arguments.plan;
    const int rank = blockIdx.x % plan.cluster();
    const int n_rank = rank % plan.n_blocks;
    const int k_rank = rank / plan.n_blocks;
    const uint32_t task = blockIdx.x / plan.cluster();
    const uint32_t row_blocks = plan.row_blocks(gemm.m);
    const Position position = gemm.batch.locate(task / row_blocks);
    const int first_row = task % row_blocks * plan.rows();
    const int all_k_boxes = ceil_div(gemm.k, kBox);
    const int first_k_box = all_k_boxes * k_rank / plan.k_blocks;
    const int k_boxes = all_k_boxes * (k_rank + 1) / plan.k_blocks - first_k_box;

    Pipeline<kTile, false> pipeline(arguments, shared, position, first_row);
    const int warp = pipeline.warp();
    Fragment<kTile, kOperands> fragment(gemm, position, first_row + warp * kWarpRows);
    if (pipeline.multiplies()) {
      pipeline.multiply(fragment.values, k_boxes);
    } else if (pipeline.copies()) {
      pipeline.copy_tile(n_rank * kTile, first_k_box, k_boxes);
    }
    __syncthreads();  // the stages are free
    ptx::let_next_kernel_start();

    // Each warp's rows are finished by one of the blocks that divided k.
    const bool has_rows = pipeline.multiplies() && fragment.exists();
    const bool finishes = has_rows && warp % plan.k_blocks == k_rank;
    if (plan.k_blocks > 1) {
      float4* parts =
          reinterpret_cast<float4*>(shared) + warp * kParts * kWarpSize + fragment.lane();
      if (has_rows && !finishes) give_sums(fragment, parts);
      Cluster::sync();
      for (int other = 1; finishes && other < plan.k_blocks; ++other) {
        take_sums(fragment,
                  Cluster::map_shared_rank(parts, (rank + other * plan.n_blocks) % plan.cluster()));
      }
    }

    Totals mine[2];
    Totals whole[2];
    Totals* shared_totals = reinterpret_cast<Totals*>(shared + plan.statistics_offset(gemm.k)) +
                            warp * kWarpRows + fragment.lane() / 4;
    if (finishes) {
      fragment.make_logits(n_rank * kTile);
      fragment.absorb(mine, [&](float& x, int, float weight, float) { x = gemm.log ? x : weight; });
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        whole[h] = fragment.merge_lanes(mine[h]);
        if (plan.n_blocks > 1 && fragment.lane() % 4 == 0) shared_totals[8 * h] = whole[h];
      }
    }
    if (plan.n_blocks > 1) {
      Cluster::sync();
      if (finishes) gather_totals(fragment, shared_totals, rank - n_rank, plan.n_blocks, whole);
    }
    // A block's shared memory must outlast the others' reads of it.
    if (plan.cluster() > 1) Cluster::barrier_arrive();
    if (finishes) {
      finish(fragment, gemm, mine, whole);
      fragment.store(n_rank * kTile, shared + plan.staging_offset(gemm.k) + warp * kStagingBytes);
      if (n_rank == 0) fragment.put_statistics(whole);
    }
    if (plan.cluster() > 1) Cluster::barrier_wait();
  }

 private:
  static constexpr int kParts = kTile / 8;  // of four sums, in a thread

  static FN_KERNEL void give_sums(const Fragment<kTile, kOperands>& fragment, float4* parts) {
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const float* v = fragment.values + 4 * i;
      parts[i * kWarpSize] = {v[0], v[1], v[2], v[3]};
    }
  }

  static FN_KERNEL void take_sums(Fragment<kTile, kOperands>& fragment, const float4* parts) {
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const float4 part = parts[i * kWarpSize];
      float* v = fragment.values + 4 * i;
      v[0] += part.x;
      v[1] += part.y;
      v[2] += part.z;
      v[3] += part.w;
    }
  }

  // The four lanes of a row each fetch up to two of the `blocks` totals.
  static FN_KERNEL void gather_totals(const Fragment<kTile, kOperands>& fragment,
                                      Totals* shared_totals, int first_rank, int blocks,
                                      Totals (&whole)[2]) {
    Totals parts[2][2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int block = fragment.lane() % 4 + 4 * i;
      if (block >= blocks) continue;
      const Totals* theirs = Cluster::map_shared_rank(shared_totals, first_rank + block);
      parts[0][i] = theirs[0];
      parts[1][i] = theirs[8];
    }
#pragma unroll
    for (int h = 0; h < 2; ++h)
      whole[h] = fragment.merge_lanes(fragment.merge(parts[h][0], parts[h][1]));
  }

  // Unless the result is a logarithm, the fragment already holds weights relative to `mine`.
  static FN_KERNEL void finish(Fragment<kTile, kOperands>& fragment, const Gemm& gemm,
                               const Totals (&mine)[2], const Totals (&whole)[2]) {
    if (gemm.log) return fragment.normalize(whole);
    float factors[2];
#pragma unroll
    for (int h = 0; h < 2; ++h)
      factors[h] = fragment.factor(mine[h], whole[h].maximum) / fragment.divisor(whole[h]);
    fragment.each([&](float& x, int e) { x *= factors[fragment.half(e)]; });
  }
};

}  // namespace fused_norm::cuda
