// GEMMs with a float32 result on the CPU, where ATen's own would round it to the operands'
// dtype.
#pragma once

#include <ATen/core/Tensor.h>

namespace fused_norm {

// logits = a @ b. The batches broadcast to that of `logits`, whose rows are contiguous. No size is
// zero, and nothing is float64. `a` may be copied; `b` is read where it lies.
void multiply_on_cpu(const at::Tensor& logits, const at::Tensor& a, const at::Tensor& b);

// rows @ weight.T + bias in rows' dtype, through that and a bounded float32 temporary.
at::Tensor linear_on_cpu(const at::Tensor& rows, const at::Tensor& weight, const at::Tensor& bias);

// Whether linear_on_cpu is faster than ATen's half-precision GEMM.
bool outruns_aten_in_halves(int64_t multiplications);

}  // namespace fused_norm
