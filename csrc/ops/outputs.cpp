#include "ops/outputs.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#ifdef FN_WITH_CUDA
#include <ATen/cuda/EmptyTensor.h>
#endif

#include "ops/checks.h"

namespace fused_norm {

at::Tensor new_output(c10::SymIntArrayRef shape, at::ScalarType dtype, const at::Tensor& like) {
  // Going round the dispatcher saves a tenth of a small call.
  if (like.is_cpu()) return at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(shape), dtype);
#ifdef FN_WITH_CUDA
  if (like.is_cuda()) {
    return at::detail::empty_cuda(C10_AS_INTARRAYREF_SLOW(shape), dtype, like.device(), {});
  }
#endif
  return at::empty_symint(shape, like.options().dtype(dtype));
}

View writable_view_of(const at::Tensor& tensor) {
  if (tensor.defined()) tensor.mutable_data_ptr();
  return view_of(tensor);
}

}  // namespace fused_norm
