#include "torch/python/kinds.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

namespace fused_norm {

PyObject* kinds(PyObject*, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer)) Py_RETURN_NONE;
  c10::SmallVector<int64_t, 48> key;
  const auto add = [&](auto... values) { key.append({static_cast<int64_t>(values)...}); };
  for (const at::DeviceType device : {at::kCPU, at::kCUDA}) {
    add(at::autocast::is_autocast_enabled(device) ? at::autocast::get_autocast_dtype(device)
                                                  : at::ScalarType::Undefined);
  }
  at::IntArrayRef first;
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (objects[i] == Py_None) {
      add(-1);
      continue;
    }
    if (!THPVariable_CheckExact(objects[i])) Py_RETURN_NONE;
    const at::Tensor& tensor = THPVariable_Unpack(objects[i]);
    if (tensor.layout() != at::kStrided || tensor.is_nested() ||
        tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
      Py_RETURN_NONE;
    }
    const at::IntArrayRef sizes = tensor.sizes();
    if (i == 0) first = sizes;
    const bool contiguous = tensor.is_contiguous();
    add(sizes.size(), sizes.empty() ? 0 : sizes.back(), tensor.scalar_type(),
        tensor.device().type(), sizes == first, contiguous);
    for (size_t d = 0; d < sizes.size() && !contiguous; ++d) {
      const at::IntArrayRef strides = tensor.strides();
      add(std::count_if(strides.begin(), strides.end(), [&](int64_t s) { return s > strides[d]; }));
    }
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(key.data()),
                                   static_cast<Py_ssize_t>(key.size_in_bytes()));
  END_HANDLE_TH_ERRORS
}

}  // namespace fused_norm
