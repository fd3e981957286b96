// GemmKind::kDraft, first half. A block goes through a slice of the columns, and writes each value
// relative to its row's maximum so far. revision.cuh completes the result.
#pragma once

#include "cuda/gemm/draft_code.cuh"
#include "cuda/gemm/fragment.cuh"

namespace fused_norm::cuda {

template <int kTile, bool kOperands>
class Draft {
 public:
  FN_KERNEL Draft(const GemmArguments& arguments, Fragment<kTile, kOperands>& fragment,
                  const Outlet& outlet)
      : gemm_(arguments.gemm), fragment_(fragment), outlet_(outlet) {}

  FN_KERNEL void take_tile(int tile_first) {
    const DraftCode code{gemm_.batch.dtype(Gemm::kResult) == DType::kFloat16, gemm_.log};
    if (code.log) {
      fragment_.template absorb<false>(totals_);
      const float shifts[2] = {shift_for(totals_[0].maximum), shift_for(totals_[1].maximum)};
      const float unit = fragment_.unit();
      fragment_.each([&](float& x, int e) {
        x = fminf(fmaf(shifts[fragment_.half(e)] - x, unit, 1), code.largest());
      });
    } else {
      fragment_.absorb(totals_);
    }
    fragment_.store_pairs(tile_first, outlet_, [&](const float* x) {
      return __byte_perm(code.encode(x[0]), code.encode(x[1]), 0x7632);
    });
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Totals whole = fragment_.merge_lanes(totals_[h]);
      if (!fragment_.leads(h)) continue;
      fragment_.template address<Totals>(Gemm::kTotals, fragment_.row(h))[tile_first / kTile] = {
          whole.maximum * fragment_.unit(), whole.sum};
    }
  }

  FN_KERNEL void finish(int) const {
    outlet_.close();
  }

 private:
  const Gemm& gemm_;
  Fragment<kTile, kOperands>& fragment_;
  Outlet outlet_;
  Totals totals_[2] = {Totals::none(), Totals::none()};
};

}  // namespace fused_norm::cuda
