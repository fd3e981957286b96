#include "core/log_prob.h"
#include "cpu/run_rows.h"

namespace fused_norm::cpu::CPU_CAPABILITY {
template void run_rows(const Softmax&, Access, uint32_t, uint32_t);
template void run_rows(const LogProb&, Access, uint32_t, uint32_t);
}  // namespace fused_norm::cpu::CPU_CAPABILITY
