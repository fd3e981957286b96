// GemmKind::kSweep. A block reduces its rows of one slice of the vocabulary to partials.
#pragma once

#include "cuda/gemm/fragment.cuh"
#include "cuda/gemm/partials.cuh"
#include "cuda/gemm/pipeline.cuh"

namespace fused_norm::cuda {

template <int kTile, bool kOperands>
class Sweep {
 public:
  static FN_KERNEL void run(const GemmArguments& arguments, std::byte* shared) {
    const Gemm& gemm = arguments.gemm;
    const GemmPlan& plan = arguments.plan;
    // Blocks are numbered by row within a band, then by slice, then by band.
    const int first_in_band = blockIdx.x / (plan.band * plan.slices) * plan.band;
    const int band = min(plan.band, plan.row_blocks(gemm.m) - first_in_band);
    const int index = blockIdx.x - first_in_band * plan.slices;
    const int slice = index / band;
    const RowBlock rows{{}, (first_in_band + index % band) * plan.rows()};
    const int64_t tiles = ceil_div(gemm.n, kTile);
    const int begin = tiles * slice / plan.slices * kTile;
    const int end = tiles * (slice + 1) / plan.slices * kTile;
    const int k_boxes = ceil_div(gemm.k, kBox);

    Pipeline<kTile, false> pipeline(arguments, shared);
    if (pipeline.multiplies()) {
      Fragment<kTile, kOperands> fragment(gemm);
      fragment.place(rows, pipeline.warp());
      Sweep sweep(gemm, fragment);
#pragma unroll 1
      for (int first = begin; first < end; first += kTile) {
        pipeline.multiply(fragment.values, k_boxes);
        if (fragment.exists()) sweep.take_tile(first);
      }
      ptx::let_next_kernel_start();
      sweep.put_partials(gemm.partials + int64_t{slice} * gemm.m);
    } else if (pipeline.copies()) {
      for (int first = begin; first < end; first += kTile) pipeline.copy_tile(rows, first, k_boxes);
    }
    pipeline.settle();
  }

 private:
  FN_KERNEL Sweep(const Gemm& gemm, Fragment<kTile, kOperands>& fragment)
      : gemm_(gemm), fragment_(fragment) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int64_t target = fragment.row(h) < gemm.m ? gemm.targets[fragment.row(h)] : -1;
      targets_[h] = target >= 0 && target < gemm.n ? static_cast<int>(target) : -1;
    }
  }

  FN_KERNEL void take_tile(int tile_first) {
    fragment_.make_logits(tile_first);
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

  FN_KERNEL void put_partials(Partial* partials) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      Partial partial{totals_[h].maximum * fragment_.unit(), totals_[h].sum,
                      weighted_[h] * std::numbers::ln2_v<float>,
                      target_logits_[h] * fragment_.unit()};
      merge_partials<4>(partial);
      if (fragment_.leads(h)) partials[fragment_.row(h)] = partial;
    }
  }

  const Gemm& gemm_;
  Fragment<kTile, kOperands>& fragment_;
  int targets_[2];
  Totals totals_[2] = {Totals::none(), Totals::none()};
  float weighted_[2] = {};  // the sum of w log2 w
  float target_logits_[2] = {};
};

}  // namespace fused_norm::cuda
