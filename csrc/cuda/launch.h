// Launches kernels. Nothing here synchronises or allocates.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/kernels.h"
#include "plan/row_plan.h"

namespace fused_norm::cuda {

// Throws unless `status` is success.
void check(cudaError_t status);

// Of the current device, which has this index. Queried once.
const DeviceFacts& device_facts(int index);

struct LaunchShape {
  dim3 grid;
  dim3 block;
  dim3 cluster{};
  int shared_bytes = 0;
};

// On Hopper the launch overlaps the kernel before it, so `kernel` must wait_for_previous_kernel.
void launch(const void* kernel, const LaunchShape& shape, void** arguments,
            const DeviceFacts& device, cudaStream_t stream);

// `op` points to the operation that `kernel` was compiled for. Throws if the launch fails.
void launch_rows(const void* kernel, const RowPlan& plan, const void* op, uint32_t rows,
                 const DeviceFacts& device, cudaStream_t stream);

}  // namespace fused_norm::cuda
