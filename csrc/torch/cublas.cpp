#ifdef FN_WITH_CUDA
#include "torch/cublas.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/TypeCast.h>

namespace fused_norm {
namespace {

int as_int(int64_t value) {
  return c10::checked_convert<int>(value, "cuBLAS's int");
}

// cuBLAS is column-major, so it sees a matrix with contiguous rows as that matrix's transpose.
struct Transposed {
  explicit Transposed(const at::Tensor& matrices) : tensor(matrices) {
    if (runs_along(2)) return;
    if (runs_along(1)) {
      operation = CUBLAS_OP_T;
    } else {
      tensor = tensor.clone(at::MemoryFormat::Contiguous);
    }
  }

  int leading_dimension() const {
    const int dim = operation == CUBLAS_OP_N ? 2 : 1;
    return as_int(tensor.size(3 - dim) == 1 ? tensor.size(dim) : tensor.stride(3 - dim));
  }

  at::Tensor tensor;
  cublasOperation_t operation = CUBLAS_OP_N;

 private:
  bool runs_along(int dim) const {
    return (tensor.stride(dim) == 1 || tensor.size(dim) == 1) &&
           (tensor.size(3 - dim) == 1 || tensor.stride(3 - dim) >= tensor.size(dim));
  }
};

}  // namespace

void multiply_halves(const at::Tensor& result, const at::Tensor& a, const at::Tensor& b) {
  const c10::cuda::CUDAGuard guard(result.device());
  // The transposed result is the transposed b times the transposed a.
  const Transposed left(b);
  const Transposed right(a);
  const cudaDataType dtype = a.scalar_type() == at::kHalf ? CUDA_R_16F : CUDA_R_16BF;
  const float one = 1;
  const float zero = 0;
  const cublasStatus_t status = cublasGemmStridedBatchedEx(
      at::cuda::getCurrentCUDABlasHandle(), left.operation, right.operation, as_int(b.size(2)),
      as_int(a.size(1)), as_int(a.size(2)), &one, left.tensor.const_data_ptr(), dtype,
      left.leading_dimension(), left.tensor.stride(0), right.tensor.const_data_ptr(), dtype,
      right.leading_dimension(), right.tensor.stride(0), &zero, result.mutable_data_ptr(),
      CUDA_R_32F, as_int(std::max(result.stride(1), result.size(2))), result.stride(0),
      as_int(result.size(0)), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS,
              "fused_norm: cuBLAS error: ", cublasGetStatusString(status));
}

}  // namespace fused_norm
#endif
