#include "core/softmax.h"
#include "cuda/kernels.cuh"

namespace fused_norm::cuda {
template const void* mixed_kernel<Softmax>(const RowPlan&, Features);
}  // namespace fused_norm::cuda
