// The compiled GEMM kernels, as host code sees them.
#pragma once

#include <cuda.h>

#include "gemm/attention_heads.h"
#include "gemm/gemm.h"
#include "gemm/linear.h"
#include "gemm/scheduler.h"

namespace fused_norm::cuda {

// Every tensor map has five dimensions: the contiguous one, the matrix's other one, and the batch's
// three.
struct SoftmaxArguments {
  CUtensorMap maps[3];  // by slot
  GemmPlan plan;
  TileScheduler scheduler;
  Gemm gemm;
};

struct LinearArguments {
  CUtensorMap input;
  CUtensorMap skip;
  CUtensorMap weights[Linear::kMaxLayers];
  CUtensorMap results[Linear::kMaxLayers];
  GemmPlan plan;
  TileScheduler scheduler;
  Linear gemm;
  SumNorm norm;          // if it has a result, which is results[1]
  AttentionHeads heads;  // if they have a size
};

// These take the arguments of their name. Where they were not compiled for sm_90a, they are empty
// and allow one thread.
const void* softmax_kernel_for(const GemmPlan& plan, Extras extras);
const void* linear_kernel_for(const LinearArguments& arguments);

// Takes AttentionHeads. It runs on any card.
const void* attention_heads_kernel(const AttentionHeads& heads);

// Takes a RescalePass, and its warps.
const void* rescale_pass_kernel(DType dtype);

}  // namespace fused_norm::cuda
