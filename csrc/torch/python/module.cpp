// fused_norm._C: eager entry points, build information and plan inspection.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "torch/choose_tokens.h"
#include "torch/execute.h"
#include "torch/gemm_softmax.h"
#include "torch/linear.h"
#include "torch/log_prob.h"
#include "torch/norm.h"
#include "torch/python/eager.h"
#include "torch/python/kinds.h"
#include "torch/python/plans.h"
#include "torch/softmax.h"

namespace fused_norm {
namespace {

namespace py = pybind11;

PyObject* norm(PyObject*, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  NormCall call;
  ArgumentReader reader(objects, count);
  reader({"out"}, call.out);
  reader({"in_place"}, call.in_place);
  NormCall::for_each_argument(call, reader);
  return run_eagerly(call, reader, call.targets());
  END_HANDLE_TH_ERRORS
}

template <class Call>
PyObject* functional(PyObject*, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  Call call;
  ArgumentReader reader(objects, count);
  Call::for_each_argument(call, reader);
  return run_eagerly(call, reader);
  END_HANDLE_TH_ERRORS
}

// Stands in for `registered`, PyTorch's entry point to a functional operator, and leaves to it
// every call that is not an ordinary one.
template <class Call>
PyObject* operator_shortcut(PyObject* registered, PyObject* arguments, PyObject* keywords) {
  HANDLE_TH_ERRORS
  Call call;
  ArgumentReader reader(PySequence_Fast_ITEMS(arguments), PyTuple_GET_SIZE(arguments), keywords);
  Call::for_each_argument(call, reader);
  if (!reader.fits_schema() || !reader.may_skip_dispatcher() || !tracked_inputs(call).empty())
    return PyObject_Call(registered, arguments, keywords);
  return wrap_all<py::list>(run_past_dispatcher(call));
  END_HANDLE_TH_ERRORS
}

// CPython's own calling conventions: pybind11's overload resolution would show in a small call.
PyMethodDef method(const char* name, auto* function, int convention = METH_FASTCALL) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), convention,
          nullptr};
}

// Binds the eager entry point `name`, and `shortcuts[name]`, which wraps PyTorch's.
template <class Call, auto kEager = &functional<Call>>
void bind_operator(py::module_& module, const char* name) {
  static PyMethodDef eager[] = {method(name, kEager), {}};
  static PyMethodDef shortcut =
      method(name, &operator_shortcut<Call>, METH_VARARGS | METH_KEYWORDS);
  if (PyModule_AddFunctions(module.ptr(), eager) != 0) throw py::error_already_set();
  module.attr("shortcuts")[name] = py::cpp_function(+[](py::handle registered) {
    return py::reinterpret_steal<py::object>(PyCFunction_New(&shortcut, registered.ptr()));
  });
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.attr("shortcuts") = py::dict();
  bind_operator<NormCall, &norm>(module, "norm");
  bind_operator<SoftmaxCall>(module, "softmax");
  bind_operator<GemmSoftmaxCall>(module, "gemm_softmax");
  bind_operator<LogProbCall>(module, "linear_log_prob");
  bind_operator<TopKCall>(module, "linear_top_k");
  bind_operator<SampleCall>(module, "linear_sample");
  bind_operator<NormLinearCall>(module, "norm_linear");
  bind_operator<LinearSkipCall>(module, "linear_skip");
  static PyMethodDef others[] = {method("kinds", &kinds), {}};
  if (PyModule_AddFunctions(module.ptr(), others) != 0) throw py::error_already_set();
  module.def("cpu_instruction_set", &cpu_instruction_set);
  bind_row_plans(module);
  bind_gemm_plans(module);
}

}  // namespace fused_norm
