#include "rows/cuda/kernels.cuh"
#include "rows/ops/norm.h"

namespace fused_norm::cuda {
template const void* mixed_kernel<ServingNorm>(const RowPlan&, Features);
}  // namespace fused_norm::cuda
