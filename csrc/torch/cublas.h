// cuBLAS's GEMM of half-precision operands into float32. For builds with CUDA alone.
#pragma once

#include <ATen/core/Tensor.h>

namespace fused_norm {

// result = a @ b, all of rank 3, accumulated in float32. The result's rows are contiguous.
//
// ATen's own follows global settings, and raises under allow_fp16_accumulation.
void multiply_halves(const at::Tensor& result, const at::Tensor& a, const at::Tensor& b);

}  // namespace fused_norm
