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

// CPython's own calling convention: pybind11's overload resolution would show in a small call.
template <auto kFunction>
PyMethodDef fast_call(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(kFunction)), METH_FASTCALL,
          nullptr};
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  static PyMethodDef entry_points[] = {fast_call<&norm>("norm"),
                                       fast_call<&functional<SoftmaxCall>>("softmax"),
                                       fast_call<&functional<GemmSoftmaxCall>>("gemm_softmax"),
                                       fast_call<&functional<LogProbCall>>("linear_log_prob"),
                                       fast_call<&functional<TopKCall>>("linear_top_k"),
                                       fast_call<&functional<SampleCall>>("linear_sample"),
                                       fast_call<&functional<NormLinearCall>>("norm_linear"),
                                       fast_call<&functional<LinearSkipCall>>("linear_skip"),
                                       fast_call<&kinds>("kinds"),
                                       {}};
  if (PyModule_AddFunctions(module.ptr(), entry_points) != 0) throw py::error_already_set();
  module.def("cpu_instruction_set", &cpu_instruction_set);
  bind_row_plans(module);
  bind_gemm_plans(module);
}

}  // namespace fused_norm
