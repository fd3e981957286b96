#include "rows/ops/norm.h"
#include "rows/cpu/run_rows.h"

namespace fused_norm::cpu::CPU_CAPABILITY {
template void run_rows(const Norm&, Access, uint32_t, uint32_t);
}  // namespace fused_norm::cpu::CPU_CAPABILITY
