// Head::Goal::kScore. Reduces each token's slice to a Partial.
#pragma once

#include "gemm/epilogue/head.cuh"
#include "gemm/epilogue/merge_lanes.cuh"

namespace fused_norm::cuda {

template <int kColumns>
class Score : public HeadEpilogue<kColumns> {
  using Base = HeadEpilogue<kColumns>;
  using Base::head_;
  using Base::logits_;
  using Base::rates;
  using Base::tokens_;
  using Base::totals_;
  using typename Base::Part;

 public:
  using Base::Base;

  FN_KERNEL void begin(const Task& task) {
    Base::begin(task);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int64_t target = tokens_[h] >= 0 ? head_.targets[tokens_[h]] : -1;
      targets_[h] = target >= 0 && target < this->gemm_.n ? static_cast<int>(target) : -1;
      weighted_[h] = target_logits_[h] = 0;
    }
  }

  template <class Ring>
  FN_KERNEL void take_tile(Ring&, int tile_first, int) {
    if (!this->exists()) return;
    this->make(tile_first);
    const int first = Part::first_column(tile_first);
    const int columns[2] = {targets_[0] - first, targets_[1] - first};
    if (min(static_cast<uint32_t>(columns[0]), static_cast<uint32_t>(columns[1])) < kColumns) {
      logits_.each([&](float& x, int e) {
        const int h = Part::half(e);
        if (columns[h] == Part::column(e)) target_logits_[h] = x;
      });
    }
    logits_.raise(totals_, rates(), [&](int h, const MaximumStep& step) {
      weighted_[h] = step.weighted(totals_[h].sum, weighted_[h]);
    });
    if (!head_.entropy) return logits_.add_weights(totals_, rates());
    float of_tile[2] = {};
    logits_.add_weights(totals_, rates(), [&](int e, float weight, float exponent) {
      float& weighted = of_tile[Part::half(e)];
      weighted = fmaf(weight, fmaxf(exponent, -FLT_MAX), weighted);
    });
    weighted_[0] += of_tile[0];
    weighted_[1] += of_tile[1];
  }

  FN_KERNEL void end_pass(const Task& task, int) const {
    Partial* partials = head_.partials + int64_t{task.slice} * head_.tokens;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Partial partial =
          merge_partials<4>({this->totals(h), weighted_[h], target_logits_[h] * this->units_[h]});
      if (this->leads(h)) partials[tokens_[h]] = partial;
    }
  }

 private:
  int targets_[2];
  float weighted_[2];  // see Partial
  float target_logits_[2];
};

}  // namespace fused_norm::cuda
