// The compiled GEMM kernels, as host code sees them.
#pragma once

#include <cuda.h>

#include "core/gemm.h"
#include "plan/gemm_plan.h"

namespace fused_norm::cuda {

struct GemmArguments {
  // By slot. Five dimensions each: the contiguous one, the matrix's other one, and the batch's
  // three.
  CUtensorMap maps[3];
  GemmPlan plan;
  Gemm gemm;
};

// Takes GemmArguments. Where it was not compiled for sm_90a, it is empty and allows one thread.
const void* gemm_kernel_for(const GemmPlan& plan, bool has_bias_or_mask);

// Takes a LogProbMerge, and a warp for each token.
const void* merge_kernel();

// Takes a Revision, and its warps.
const void* revision_kernel(DType dtype);

}  // namespace fused_norm::cuda
