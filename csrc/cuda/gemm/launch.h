// Launches the GEMM kernels. Nothing here synchronises or allocates.
#pragma once

#include <cuda_runtime_api.h>

#include "core/gemm.h"
#include "plan/gemm_plan.h"

namespace fused_norm::cuda {

void launch_gemm(const Gemm& gemm, const GemmPlan& plan, const DeviceFacts& device,
                 cudaStream_t stream);

void launch_revision(const Revision& revision, DType dtype, const DeviceFacts& device,
                     cudaStream_t stream);

void launch_merge(const LogProbMerge& merge, const DeviceFacts& device, cudaStream_t stream);

}  // namespace fused_norm::cuda
