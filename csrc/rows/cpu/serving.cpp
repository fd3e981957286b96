#include "rows/cpu/run_rows.h"
#include "rows/ops/norm.h"

namespace fused_norm::cpu::CPU_CAPABILITY {
template void run_rows(const ServingNorm&, const RowProblem&, uint32_t, uint32_t);
}  // namespace fused_norm::cpu::CPU_CAPABILITY
