#include "torch/checks.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/safe_numerics.h>

#include <cmath>
#include <limits>
#include <string>

#include "core/overlap.h"

namespace fused_norm {
namespace {

#ifdef FN_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

// A size that only the data decides becomes a run-time assertion.
bool must_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

bool is_traced(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers(
      {c10::DispatchKey::Python, c10::DispatchKey::Functionalize});
  return tensor.is_meta() || tensor.key_set().has_any(kWrappers);
}

// Layouts that are symbolic are checked when the traced program runs.
bool has_known_layout(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() && tensor.numel() > 0;
}

View view_at(const void* data, const at::Tensor& tensor) {
  return {static_cast<std::byte*>(const_cast<void*>(data)),
          dtype_of(tensor.scalar_type()),
          {tensor.sizes().data(), tensor.sizes().size()},
          {tensor.strides().data(), tensor.strides().size()}};
}

// A traced tensor has no address, and is placed by its offset into its storage.
View placement(const at::Tensor& tensor) {
  if (!is_traced(tensor)) return view_of(tensor);
  return view_at(reinterpret_cast<const void*>(tensor.storage_offset() * tensor.element_size()),
                 tensor);
}

bool may_share_memory(const at::Tensor& a, const at::Tensor& b) {
  return has_known_layout(a) && has_known_layout(b) &&
         (!(is_traced(a) || is_traced(b)) || a.is_alias_of(b));
}

}  // namespace

Checks::Checks(const char* function, Argument first) : function_(function), first_(first) {
  present(first);
  const at::Tensor& tensor = first.tensor;
  if (tensor.is_cuda() && !kWithCuda) {
    fail(first.name, " is on ", tensor.device(),
         ", but this build of fused_norm is CPU-only; install it again where the GPU is visible");
  }
  if (!tensor.is_cpu() && !tensor.is_cuda() && !tensor.is_meta()) {
    fail(first.name, " is on ", tensor.device(), "; it must be on the CPU or a CUDA device");
  }
}

void Checks::present(Argument argument) const {
  TORCH_CHECK_TYPE(argument.tensor.defined(), function_, ": ", argument.name,
                   " is None; it must be a Tensor");
}

void Checks::dense_on_device(Argument argument) const {
  const at::Tensor& tensor = argument.tensor;
  if (!tensor.defined()) return;
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    fail(argument.name, " has layout ", tensor.layout(), tensor.is_nested() ? " (nested)" : "",
         "; it must be a dense tensor or a jagged nested tensor");
  }
  if (tensor.device() != first_.tensor.device()) {
    fail(argument.name, " is on ", tensor.device(), "; it must be on ", first_.tensor.device(),
         ", as ", first_.name, " is");
  }
  if (has_known_layout(tensor) && !is_traced(tensor)) {
    // A storage that was shrunk under its tensor, as FSDP does, would be read out of bounds.
    const int64_t needed =
        tensor.storage_offset() * tensor.element_size() +
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
    if (static_cast<int64_t>(tensor.storage().nbytes()) < needed) {
      fail(argument.name, " has a storage of ", tensor.storage().nbytes(),
           " bytes; its shape and strides need ", needed);
    }
  }
}

void Checks::floating(Argument argument) const {
  if (!argument.tensor.defined()) return;
  floating(argument.name, argument.tensor.scalar_type());
  dense_on_device(argument);
}

void Checks::floating(const char* name, at::ScalarType dtype) const {
  if (dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat || dtype == at::kDouble) {
    return;
  }
  fail(name, " has dtype ", dtype_name(dtype),
       "; it must be float16, bfloat16, float32 or float64");
}

void Checks::shape(Argument argument, c10::SymIntArrayRef expected, const char* meaning) const {
  if (!argument.tensor.defined() || same_shape(argument.tensor.sym_sizes(), expected)) return;
  fail(argument.name, " has shape ", argument.tensor.sym_sizes(), "; it must have ", meaning, ", ",
       expected);
}

void Checks::broadcasts(Argument argument, c10::SymIntArrayRef target, const char* meaning) const {
  if (!argument.tensor.defined()) return;
  const c10::SymIntArrayRef sizes = argument.tensor.sym_sizes();
  bool fits = sizes.size() <= target.size();
  for (size_t back = 1; fits && back <= sizes.size(); ++back) {
    const c10::SymInt& size = sizes[sizes.size() - back];
    fits = TORCH_GUARD_OR_FALSE(size.sym_eq(1)) || must_equal(size, target[target.size() - back]);
  }
  if (!fits) {
    fail(argument.name, " has shape ", sizes, "; it must broadcast to ", meaning, ", ", target);
  }
}

void Checks::finite(const char* name, double value) const {
  if (std::abs(value) <= std::numeric_limits<float>::max()) return;
  fail(name, " is ", value, "; it must be finite in float32");
}

void Checks::allocatable(c10::SymIntArrayRef shape, at::ScalarType dtype) const {
  auto bytes = static_cast<int64_t>(c10::elementSize(dtype));
  for (const c10::SymInt& size : shape) {
    if (c10::mul_overflows(bytes, size.maybe_as_int().value_or(1), &bytes)) {
      fail("a result of shape ", shape, " overflows; its size in bytes must be below 2^63");
    }
  }
}

void Checks::writable(Argument output) const {
  if (!has_known_layout(output.tensor)) return;
  if (output.tensor.is_inference() && !c10::InferenceMode::is_enabled() &&
      !is_traced(output.tensor)) {
    fail(output.name, " is an inference tensor; it can be written only in inference mode");
  }
  if (overlaps_itself(placement(output.tensor))) {
    fail(output.name, " overlaps itself (shape ", output.tensor.sizes(), ", strides ",
         output.tensor.strides(), "); each of its elements must have memory of its own");
  }
}

void Checks::apart(Argument output, Argument other) const {
  if (may_share_memory(output.tensor, other.tensor) &&
      overlap(placement(output.tensor), placement(other.tensor))) {
    fail(output.name, " overlaps ", other.name, "; the two must not share memory");
  }
}

void Checks::same_or_apart(Argument output, Argument other) const {
  if (!may_share_memory(output.tensor, other.tensor)) return;
  const View written = placement(output.tensor);
  const View read = placement(other.tensor);
  if (!same_elements(written, read) && overlap(written, read)) {
    fail(output.name, " partly overlaps ", other.name,
         "; it must be the same tensor or apart from it");
  }
}

std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

bool same_shape(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), must_equal);
}

View view_of(const at::Tensor& tensor) {
  return tensor.defined() ? view_at(tensor.const_data_ptr(), tensor) : View{};
}

DType dtype_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kFloat:
      return DType::kFloat32;
    case at::kBool:
      return DType::kByte;
    case at::kFloat8_e4m3fn:
      return DType::kFloat8E4M3;
    case at::kFloat8_e5m2:
      return DType::kFloat8E5M2;
    case at::kChar:
      return DType::kInt8;
    default:
      return DType::kFloat64;
  }
}

}  // namespace fused_norm
