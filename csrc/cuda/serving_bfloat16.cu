#include "core/norm.h"
#include "cuda/kernels.cuh"

namespace fused_norm::cuda {
template const void* uniform_kernel<ServingNorm, DType::kBFloat16>(const RowPlan&, Features);
}  // namespace fused_norm::cuda
