// fused_norm._C: eager entry points, build information and plan inspection.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "ops/execute.h"
#include "ops/norm.h"
#include "python/eager.h"

namespace fused_norm {
namespace {

namespace py = pybind11;

template <class Call>
void check_count(Py_ssize_t given, Py_ssize_t beyond_schema) {
  static const Py_ssize_t in_schema = [] {
    Py_ssize_t count = 0;
    Call().for_each_argument([&](const char*, const auto&) { ++count; });
    return count;
  }();
  TORCH_CHECK_TYPE(given == in_schema + beyond_schema, "expected ", in_schema + beyond_schema,
                   " arguments, not ", given);
}

PyObject* norm(PyObject*, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  check_count<NormCall>(count, 2);
  NormCall call;
  ArgumentReader reader(objects);
  reader("out", call.out);
  reader("in_place", call.in_place);
  call.for_each_argument(reader);
  return run_eagerly(call, reader, call.targets());
  END_HANDLE_TH_ERRORS
}

// CPython's own calling convention: pybind11's overload resolution would show in a small call.
template <auto kFunction>
PyMethodDef fast_call(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(kFunction)), METH_FASTCALL,
          nullptr};
}

void bind_plans(py::module_& module) {
  py::enum_<Access>(module, "Access")
      .value("aligned", Access::kAligned)
      .value("shifted", Access::kShifted)
      .value("mixed", Access::kMixed)
      .value("double", Access::kDouble);
  py::class_<RowPlan>(module, "RowPlan")
      .def_readonly("access", &RowPlan::access)
      .def_readonly("streaming", &RowPlan::streaming)
      .def_readonly("vectors", &RowPlan::vectors)
      .def_readonly("threads", &RowPlan::threads)
      .def_readonly("cluster", &RowPlan::cluster)
      .def_readonly("rows_per_block", &RowPlan::rows_per_block)
      .def("__repr__", [](const RowPlan& plan) { return to_string(plan); });
  py::class_<PlanRequest>(module, "PlanRequest")
      .def(py::init<>())
      .def_readwrite("access", &PlanRequest::access)
      .def_readwrite("streaming", &PlanRequest::streaming)
      .def_readwrite("vectors", &PlanRequest::vectors)
      .def_readwrite("cluster", &PlanRequest::cluster)
      .def_readwrite("block", &PlanRequest::block)
      .def_readwrite("prefetch_rows", &PlanRequest::prefetch_rows)
      .def_readwrite("general", &PlanRequest::general)
      .def_readwrite("teams", &PlanRequest::teams)
      .def_readwrite("early_trigger", &PlanRequest::early_trigger);

  module.def(
      "plan_rows",
      [](int64_t rows, int64_t width, Access access, int element_size, int streams,
         int multiprocessors, int max_cluster) {
        return plan_rows({rows, width, access, element_size, streams},
                         {multiprocessors, max_cluster > 1, max_cluster}, {});
      },
      py::arg("rows"), py::arg("width"), py::arg("access"), py::arg("element_size"),
      py::arg("streams"), py::arg("multiprocessors"), py::arg("max_cluster"));
  module.def("request_plan", [](const PlanRequest& request) { plan_control().request = request; });
  module.def("last_plan", [] { return plan_control().last; });
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  static PyMethodDef entry_points[] = {fast_call<&norm>("norm"), {}};
  if (PyModule_AddFunctions(module.ptr(), entry_points) != 0) throw py::error_already_set();
  module.def("cpu_instruction_set", &cpu_instruction_set);
  bind_plans(module);
}

}  // namespace fused_norm
