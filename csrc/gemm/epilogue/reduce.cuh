// GemmKind::kReduce. A block reduces its rows of one slice of the vocabulary to partials.
#pragma once

#include "gemm/epilogue/merge_lanes.cuh"
#include "gemm/epilogue/softmax.cuh"

namespace fused_norm::cuda {

template <int kColumns, bool kOperands>
class Reduce : public SoftmaxEpilogue<kColumns, kOperands> {
  using Base = SoftmaxEpilogue<kColumns, kOperands>;
  using Base::gemm_;
  using Base::logits_;

 public:
  using Base::Base;

  FN_KERNEL void begin(const Task& task) {
    Base::begin(task);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int64_t target = logits_.row(h) < gemm_.m ? gemm_.targets[logits_.row(h)] : -1;
      targets_[h] = target >= 0 && target < gemm_.n ? static_cast<int>(target) : -1;
    }
  }

  template <class Ring>
  FN_KERNEL void take_tile(Ring&, int tile_first, int) {
    if (!logits_.exists()) return;
    logits_.make(tile_first);
    const int first = logits_.first_column(tile_first);
    const int columns[2] = {targets_[0] - first, targets_[1] - first};
    if (min(static_cast<uint32_t>(columns[0]), static_cast<uint32_t>(columns[1])) < kColumns) {
      logits_.each([&](float& x, int e) {
        const int h = logits_.half(e);
        if (columns[h] == logits_.column(e)) target_logits_[h] = x;
      });
    }
    if (!gemm_.entropy) return logits_.absorb(totals_);
    logits_.absorb(
        totals_,
        [&](int h, const MaximumStep& step) {
          weighted_[h] = step.weighted(totals_[h].sum, weighted_[h]);
        },
        [&](int e, float weight, float exponent) {
          float& weighted = weighted_[logits_.half(e)];
          weighted = fmaf(weight, fmaxf(exponent, -FLT_MAX), weighted);
        });
  }

  FN_KERNEL void end_pass(const Task& task, int) const {
    Partial* partials = gemm_.partials + int64_t{task.slice} * gemm_.m;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Partial partial =
          merge_partials<4>({{totals_[h].maximum * logits_.unit(), totals_[h].sum},
                             weighted_[h],
                             target_logits_[h] * logits_.unit()});
      if (logits_.leads(h)) partials[logits_.row(h)] = partial;
    }
  }

 private:
  int targets_[2];
  Totals totals_[2] = {Totals::none(), Totals::none()};
  float weighted_[2] = {};  // see Partial
  float target_logits_[2] = {};
};

}  // namespace fused_norm::cuda
