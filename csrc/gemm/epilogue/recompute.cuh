// GemmKind::kRecompute. A block keeps its rows of `a` and passes over `b` twice: for the rows'
// totals, and for the result.
#pragma once

#include "gemm/epilogue/softmax.cuh"

namespace fused_norm::cuda {

template <int kColumns, Extras kExtras>
class Recompute : public SoftmaxEpilogue<kColumns, kExtras> {
 public:
  static constexpr int kPasses = 2;
  static constexpr bool kResident = true;

  using Recompute::SoftmaxEpilogue::SoftmaxEpilogue;

  // Beyond it, every value is masked whatever the accumulator held.
  static FN_KERNEL int live_end(const SoftmaxArguments& arguments, const Task& task) {
    const Gemm& gemm = arguments.gemm;
    return gemm.causal ? min(gemm.n, task.first_row + arguments.plan.rows()) : gemm.n;
  }

  template <class Ring>
  FN_KERNEL void start(const Ring& mainloop) const {
    mainloop.await_resident();
  }

  template <class Ring>
  FN_KERNEL void take_tile(Ring&, int first, int pass) {
    auto& logits = this->logits_;
    if (!logits.exists()) return;
    logits.make(first);
    if (pass == 0) return logits.absorb(totals_);
    this->gemm_.log ? logits.take_logarithms(totals_) : logits.take_probabilities(totals_);
    logits.write(first, this->store_);
  }

  FN_KERNEL void end_pass(const Task&, int pass) {
    if (pass > 0) return;
    for (Totals& row : totals_) row = this->logits_.of_four_lanes(row);
    this->logits_.put_statistics(totals_);
  }

 private:
  Totals totals_[2] = {Totals::none(), Totals::none()};
};

}  // namespace fused_norm::cuda
