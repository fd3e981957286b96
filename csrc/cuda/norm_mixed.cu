#include "core/norm.h"
#include "cuda/kernels.cuh"

namespace fused_norm::cuda {
template const void* mixed_kernel<Norm>(const RowPlan&, Features);
}  // namespace fused_norm::cuda
