#include "rows/cuda/kernels.cuh"
#include "rows/ops/norm.h"

namespace fused_norm::cuda {
template const void* uniform_kernel<Norm, DType::kBFloat16>(const RowPlan&, Features);
}  // namespace fused_norm::cuda
