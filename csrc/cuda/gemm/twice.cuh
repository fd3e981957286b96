// GemmKind::kTwice. A block keeps its rows of `a` and passes over `b` twice.
#pragma once

#include "cuda/gemm/fragment.cuh"
#include "cuda/gemm/pipeline.cuh"

namespace fused_norm::cuda {

template <int kTile, bool kOperands>
struct Twice {
  static FN_KERNEL void run(const GemmArguments& arguments, std::byte* shared) {
    const Gemm& gemm = arguments.gemm;
    const GemmPlan& plan = arguments.plan;
    const uint32_t row_blocks = plan.row_blocks(gemm.m);
    // Last rows first: under causal masking they take longest.
    const RowBlock rows{gemm.batch.locate(blockIdx.x / row_blocks),
                        static_cast<int>(row_blocks - 1 - blockIdx.x % row_blocks) * plan.rows()};
    const int k_boxes = ceil_div(gemm.k, kBox);
    const int live_columns = gemm.causal ? min(gemm.n, rows.first + plan.rows()) : gemm.n;

    Pipeline<kTile, true> pipeline(arguments, shared);
    if (!pipeline.multiplies()) {
      if (!pipeline.copies()) return;
      pipeline.copy_resident(rows, k_boxes);
      for (int pass = 0; pass < 2; ++pass) {
        for (int first = 0; first < live_columns; first += kTile)
          pipeline.copy_tile(rows, first, k_boxes);
      }
      return;
    }

    const int warp = pipeline.warp();
    Outlet outlet(arguments, shared, warp);
    Fragment<kTile, kOperands> fragment(gemm);
    fragment.place(rows, warp);
    Totals totals[2] = {Totals::none(), Totals::none()};
    pipeline.await_resident();
    // One loop for both passes, so that the product and the masks are compiled once.
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
#pragma unroll 1
      for (int first = 0; first < (pass == 0 ? live_columns : gemm.n); first += kTile) {
        // Beyond the live columns, every value is masked whatever the fragment held.
        if (first < live_columns) pipeline.multiply(fragment.values, k_boxes);
        if (!fragment.exists()) continue;
        fragment.make_logits(first);
        if (pass == 0) {
          fragment.absorb(totals);
        } else {
          gemm.log ? fragment.take_logarithms(totals) : fragment.take_probabilities(totals);
          fragment.store(first, outlet);
        }
      }
      if (pass == 0) {
        for (Totals& row : totals) row = fragment.merge_lanes(row);
        fragment.put_statistics(totals);
      }
    }
    ptx::let_next_kernel_start();
    outlet.close();
  }
};

}  // namespace fused_norm::cuda
