#include "rows/ops/norm.h"
#include "rows/cpu/run_rows.h"
#include "rows/ops/rotate.h"

namespace fused_norm::cpu::CPU_CAPABILITY {
template void run_rows(const Norm&, const RowProblem&, uint32_t, uint32_t);
template void run_rows(const Rotate&, const RowProblem&, uint32_t, uint32_t);
}  // namespace fused_norm::cpu::CPU_CAPABILITY
