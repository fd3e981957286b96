// The loop of GemmKind::kSweep and kDraft: a block multiplies its rows by one slice of the columns.
#pragma once

#include "cuda/gemm/fragment.cuh"
#include "cuda/gemm/pipeline.cuh"

namespace fused_norm::cuda {

// A Taker is shown the logits of each tile.
template <template <int, bool> class Taker, int kTile, bool kOperands>
FN_KERNEL void run_slice(const GemmArguments& arguments, std::byte* shared) {
  const Gemm& gemm = arguments.gemm;
  const GemmPlan& plan = arguments.plan;
  // Blocks are numbered by row within a band, then by slice, then by band, then by matrix.
  const int row_blocks = plan.row_blocks(gemm.m);
  const int in_matrix = blockIdx.x % (row_blocks * plan.slices);
  const int first_in_band = in_matrix / (plan.band * plan.slices) * plan.band;
  const int band = min(plan.band, row_blocks - first_in_band);
  const int index = in_matrix - first_in_band * plan.slices;
  const int slice = index / band;
  const RowBlock rows{gemm.batch.locate(blockIdx.x / (row_blocks * plan.slices)),
                      (first_in_band + index % band) * plan.rows()};
  const int begin = slice * plan.tiles_per_slice * kTile;
  const int end = begin + min(plan.tiles_per_slice * kTile, gemm.n - begin);
  const int k_boxes = ceil_div(gemm.k, kBox);

  Pipeline<kTile, false> pipeline(arguments, shared);
  if (pipeline.multiplies()) {
    Fragment<kTile, kOperands> fragment(gemm);
    fragment.place(rows, pipeline.warp());
    Taker<kTile, kOperands> taker(arguments, fragment, Outlet(arguments, shared, pipeline.warp()));
#pragma unroll 1
    for (int first = begin; first < end; first += kTile) {
      pipeline.multiply(fragment.values, k_boxes);
      if (!fragment.exists()) continue;
      fragment.make_logits(first);
      taker.take_tile(first);
    }
    ptx::let_next_kernel_start();
    taker.finish(slice);
  } else if (pipeline.copies()) {
    for (int first = begin; first < end; first += kTile) pipeline.copy_tile(rows, first, k_boxes);
  }
  pipeline.settle();
}

}  // namespace fused_norm::cuda
