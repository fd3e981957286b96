#include "core/norm.h"
#include "cpu/run_rows.h"

namespace fused_norm::cpu::CPU_CAPABILITY {
template void run_rows(const ServingNorm&, Access, uint32_t, uint32_t);
}  // namespace fused_norm::cpu::CPU_CAPABILITY
