#include "rows/cpu/lane_rows.h"
#include "rows/cpu/run_rows.h"
#include "rows/ops/log_prob.h"

namespace fused_norm::cpu::CPU_CAPABILITY {

// Lanes add in the order of the AVX kernels' reductions, so the baseline would get other bits.
#ifdef FN_AVX
[[gnu::flatten]] void run_in_lanes(const Softmax& shared_op, uint32_t begin, uint32_t end) {
  const Softmax op = shared_op;
  Rows turned = op.rows;
  for (int slot = 0; slot < kMaxOperands; ++slot)
    turned.column_step[slot] = turned.operand[slot].step[0];
  auto* const cache = reinterpret_cast<float*>(thread_cache());
  for (uint32_t count = 0; begin < end; begin += count) {
    const Position first = op.rows.locate(begin);
    count = std::min({end - begin, op.rows.extent[0].size - first.at[0],
                      static_cast<uint32_t>(Tile<float>::size())});
    const auto run = [&]<bool kResident>() {
      LaneRows<Softmax, kResident> rows(op, turned, first, static_cast<int>(count), cache);
      op.run(rows);
    };
    op.rows.width <= kShortWidth ? run.operator()<true>() : run.operator()<false>();
  }
}
#endif

template void run_rows(const Softmax&, const RowProblem&, uint32_t, uint32_t);
template void run_rows(const CappedSoftmax&, const RowProblem&, uint32_t, uint32_t);
template void run_rows(const GeneralLogProb&, const RowProblem&, uint32_t, uint32_t);

}  // namespace fused_norm::cpu::CPU_CAPABILITY
