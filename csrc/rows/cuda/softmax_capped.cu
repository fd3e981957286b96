#include "rows/cuda/kernels.cuh"
#include "rows/ops/softmax.h"

namespace fused_norm::cuda {
template const void* mixed_kernel<CappedSoftmax>(const RowPlan&, Features);
}  // namespace fused_norm::cuda
