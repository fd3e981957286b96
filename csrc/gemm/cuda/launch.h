// Launches the direct GEMM. Nothing here synchronises or allocates.
#pragma once

#include "cuda/stream.h"
#include "gemm/plan/direct_plan.h"

namespace fused_norm::cuda {

void launch_direct(DirectGemm gemm, int batch, DType dtype, const DirectPlan& plan,
                   const Stream& stream);

}  // namespace fused_norm::cuda
