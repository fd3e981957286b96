#include "rows/cuda/kernels.cuh"
#include "rows/ops/norm.h"

namespace fused_norm::cuda {
template const void* uniform_kernel<ServingNorm, DType::kFloat16>(const RowPlan&, Features);
}  // namespace fused_norm::cuda
