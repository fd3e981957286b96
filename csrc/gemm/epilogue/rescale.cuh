// GemmKind::kRescale, first half. A block goes through a slice of the columns, and writes each
// value relative to its row's maximum so far. rescale_pass.cuh completes the result.
#pragma once

#include "gemm/epilogue/rescale_format.cuh"
#include "gemm/epilogue/softmax.cuh"

namespace fused_norm::cuda {

template <int kColumns, Extras kExtras>
class Rescale : public SoftmaxEpilogue<kColumns, kExtras> {
  using Base = SoftmaxEpilogue<kColumns, kExtras>;
  using Base::gemm_;
  using Base::logits_;

 public:
  using Base::Base;

  template <class Ring>
  FN_KERNEL void take_tile(Ring&, int tile_first, int) {
    if (!logits_.exists()) return;
    logits_.make(tile_first);
    const UnscaledFormat format{gemm_.batch.dtype(Gemm::kResult) == DType::kFloat16, gemm_.log};
    if (format.log) {
      logits_.template absorb<false>(totals_);
      const float shifts[2] = {shift_for(totals_[0].maximum), shift_for(totals_[1].maximum)};
      const float unit = logits_.unit();
      logits_.each([&](float& x, int e) {
        x = fminf(fmaf(shifts[logits_.half(e)] - x, unit, 1), format.largest());
      });
    } else {
      logits_.absorb(totals_);
    }
    logits_.write_pairs(tile_first, this->store_, [&](const float* x) {
      return __byte_perm(format.encode(x[0]), format.encode(x[1]), 0x7632);
    });
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Totals whole = logits_.of_four_lanes(totals_[h]);
      if (!logits_.leads(h)) continue;
      logits_.template address<Totals>(Gemm::kTotals, logits_.row(h))[tile_first / kColumns] = {
          whole.maximum * logits_.unit(), whole.sum};
    }
  }

 private:
  Totals totals_[2] = {Totals::none(), Totals::none()};
};

}  // namespace fused_norm::cuda
