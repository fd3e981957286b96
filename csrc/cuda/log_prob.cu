#include "core/log_prob.h"
#include "cuda/kernels.cuh"

namespace fused_norm::cuda {
template const void* mixed_kernel<LogProb>(const RowPlan&, Features);
}  // namespace fused_norm::cuda
