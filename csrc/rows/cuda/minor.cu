// The operations that have too few kernels to be worth a file's compile time each.
#include "rows/cuda/kernels.cuh"
#include "rows/ops/log_prob.h"
#include "rows/ops/rotate.h"
#include "rows/ops/softmax.h"

namespace fused_norm::cuda {
template const void* mixed_kernel<LogProb>(const RowPlan&, Features);
template const void* mixed_kernel<GeneralLogProb>(const RowPlan&, Features);
template const void* mixed_kernel<Rotate>(const RowPlan&, Features);
template const void* mixed_kernel<CappedSoftmax>(const RowPlan&, Features);
}  // namespace fused_norm::cuda
