// Plans and launches the row kernel. Nothing here synchronises or allocates.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/kernels.h"
#include "plan/row_plan.h"

namespace fused_norm::cuda {

// Of the current device, which has this index. Queried once.
const DeviceFacts& device_facts(int index);

// `op` points to the operation that `kernel` was compiled for. Throws if the launch fails.
void launch_rows(const void* kernel, const RowPlan& plan, const void* op, uint32_t rows,
                 const DeviceFacts& device, cudaStream_t stream);

}  // namespace fused_norm::cuda
