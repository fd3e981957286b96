#include "rows/cuda/kernels.cuh"
#include "rows/ops/rotate.h"

namespace fused_norm::cuda {
template const void* mixed_kernel<Rotate>(const RowPlan&, Features);
}  // namespace fused_norm::cuda
