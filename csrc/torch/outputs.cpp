#include "torch/outputs.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <sys/mman.h>

#include <memory>

#ifdef FN_WITH_CUDA
#include <ATen/cuda/EmptyTensor.h>
#endif

#include "torch/checks.h"

namespace fused_norm {
namespace {

// malloc maps fresh pages for a large tensor, and faulting them in 4 KiB at a time takes several
// times as long as the operator. Every byte is about to be written, so none is wasted.
at::Tensor on_huge_pages(at::Tensor tensor) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  void* start = tensor.mutable_data_ptr();
  size_t bytes = tensor.nbytes();
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
  return tensor;
}

}  // namespace

at::Tensor new_output(c10::SymIntArrayRef shape, at::ScalarType dtype, const at::Tensor& like) {
  // Going round the dispatcher saves a tenth of a small call.
  if (like.is_cpu()) {
    return on_huge_pages(at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(shape), dtype));
  }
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
