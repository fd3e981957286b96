#include "rows/cuda/kernels.cuh"
#include "rows/ops/softmax.h"

namespace fused_norm::cuda {
template const void* uniform_kernel<Softmax, DType::kBFloat16>(const RowPlan&, Features);
}  // namespace fused_norm::cuda
