#include "rows/cuda/kernels.cuh"
#include "rows/ops/log_prob.h"

namespace fused_norm::cuda {
template const void* mixed_kernel<LogProb>(const RowPlan&, Features);
template const void* mixed_kernel<GeneralLogProb>(const RowPlan&, Features);
}  // namespace fused_norm::cuda
