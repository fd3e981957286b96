// GemmKind::kSweep. A block reduces its rows of one slice of the vocabulary to partials.
#pragma once

#include "cuda/gemm/fragment.cuh"
#include "cuda/gemm/partials.cuh"

namespace fused_norm::cuda {

template <int kTile, bool kOperands>
class Sweep {
 public:
  FN_KERNEL Sweep(const GemmArguments& arguments, Fragment<kTile, kOperands>& fragment,
                  const Outlet&)
      : gemm_(arguments.gemm), fragment_(fragment) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int64_t target = fragment.row(h) < gemm_.m ? gemm_.targets[fragment.row(h)] : -1;
      targets_[h] = target >= 0 && target < gemm_.n ? static_cast<int>(target) : -1;
    }
  }

  FN_KERNEL void take_tile(int tile_first) {
    const int first = fragment_.first_column(tile_first);
    const int columns[2] = {targets_[0] - first, targets_[1] - first};
    if (min(static_cast<uint32_t>(columns[0]), static_cast<uint32_t>(columns[1])) < kTile) {
      fragment_.each([&](float& x, int e) {
        const int h = fragment_.half(e);
        if (columns[h] == fragment_.column(e)) target_logits_[h] = x;
      });
    }
    if (!gemm_.entropy) return fragment_.absorb(totals_);
    fragment_.absorb(
        totals_,
        [&](int h, float factor, float step) {
          weighted_[h] = factor * weighted_[h] + factor * fmaxf(step, -FLT_MAX) * totals_[h].sum;
        },
        [&](int e, float weight, float exponent) {
          float& weighted = weighted_[fragment_.half(e)];
          weighted = fmaf(weight, fmaxf(exponent, -FLT_MAX), weighted);
        });
  }

  FN_KERNEL void finish(int slice) const {
    Partial* partials = gemm_.partials + int64_t{slice} * gemm_.m;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      Partial partial{totals_[h].maximum * fragment_.unit(), totals_[h].sum,
                      weighted_[h] * std::numbers::ln2_v<float>,
                      target_logits_[h] * fragment_.unit()};
      merge_partials<4>(partial);
      if (fragment_.leads(h)) partials[fragment_.row(h)] = partial;
    }
  }

 private:
  const Gemm& gemm_;
  Fragment<kTile, kOperands>& fragment_;
  int targets_[2];
  Totals totals_[2] = {Totals::none(), Totals::none()};
  float weighted_[2] = {};  // the sum of w log2 w
  float target_logits_[2] = {};
};

}  // namespace fused_norm::cuda
