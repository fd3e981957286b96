#include "torch/python/plans.h"

#include <pybind11/stl.h>

#include "torch/cpu_gemm.h"
#include "torch/execute.h"
#include "torch/gemm.h"
#include "torch/linear_decode.h"
#include "torch/linear_fused.h"

#ifdef FN_WITH_CUDA
#include "torch/cuda_stream.h"
#endif

namespace fused_norm {

namespace py = pybind11;

void bind_row_plans(py::module_& module) {
  py::enum_<Access>(module, "Access")
      .value("aligned", Access::kAligned)
      .value("shifted", Access::kShifted)
      .value("elements", Access::kElements)
      .value("mixed", Access::kMixed)
      .value("double", Access::kDouble);
  py::class_<RowPlan>(module, "RowPlan")
      .def_readonly("access", &RowPlan::access)
      .def_readonly("streaming", &RowPlan::streaming)
      .def_readonly("across", &RowPlan::across)
      .def_readonly("vectors", &RowPlan::vectors)
      .def_readonly("threads", &RowPlan::threads)
      .def_readonly("cluster", &RowPlan::cluster)
      .def_property_readonly("staged", &RowPlan::staged)
      .def_readonly("rows_per_block", &RowPlan::rows_per_block)
      .def("__repr__", [](const RowPlan& plan) { return to_string(plan); });
  py::class_<PlanRequest>(module, "PlanRequest")
      .def(py::init<>())
      .def_readwrite("access", &PlanRequest::access)
      .def_readwrite("streaming", &PlanRequest::streaming)
      .def_readwrite("across", &PlanRequest::across)
      .def_readwrite("vectors", &PlanRequest::vectors)
      .def_readwrite("cluster", &PlanRequest::cluster)
      .def_readwrite("block", &PlanRequest::block)
      .def_readwrite("prefetch_rows", &PlanRequest::prefetch_rows)
      .def_readwrite("staged", &PlanRequest::staged)
      .def_readwrite("transposes", &PlanRequest::transposes);

  module.def(
      "plan_rows",
      [](int64_t rows, int64_t width, Access access, int element_size, int streams, bool across,
         bool result_across, bool heavy, bool plain, int multiprocessors, int max_cluster) {
        RowProblem problem{rows, width, access, element_size, streams, streams};
        problem.across = across;
        problem.result_across = result_across;
        problem.heavy = heavy;
        problem.options = plain ? Options::kFewest : Options::kSome;
        problem.dense_outputs = 1;
        return plan_rows(problem, {multiprocessors, max_cluster > 1, max_cluster}, {});
      },
      py::arg("rows"), py::arg("width"), py::arg("access"), py::arg("element_size"),
      py::arg("streams"), py::arg("across"), py::arg("result_across"), py::arg("heavy"),
      py::arg("plain"), py::arg("multiprocessors"), py::arg("max_cluster"));
  module.def("request_plan", [](const PlanRequest& request) { plan_control().request = request; });
#ifdef FN_WITH_CUDA
  // Of the current stream.
  module.def("multiprocessors", [] { return CurrentStream(at::kCUDA).facts().multiprocessors; });
  module.def("set_max_cluster", [](int n) { CurrentStream(at::kCUDA).set_max_cluster(n); });
#endif
  module.def("last_plan", [] { return plan_control().last; });
}

void bind_gemm_plans(py::module_& module) {
  py::enum_<GemmKind>(module, "GemmKind")
      .value("workspace", GemmKind::kWorkspace)
      .value("single_pass", GemmKind::kSinglePass)
      .value("recompute", GemmKind::kRecompute)
      .value("reduce", GemmKind::kReduce)
      .value("rescale", GemmKind::kRescale)
      .value("linear", GemmKind::kLinear)
      .value("decode", GemmKind::kDecode);
  py::class_<GemmPlan>(module, "GemmPlan")
      .def_readonly("kind", &GemmPlan::kind)
      .def_property_readonly("cluster", &GemmPlan::cluster)
      .def("__repr__", [](const GemmPlan& plan) { return to_string(plan); });
  py::class_<GemmRequest>(module, "GemmRequest")
      .def(py::init<>())
      .def_readwrite("kind", &GemmRequest::kind)
      .def_readwrite("tile", &GemmRequest::tile)
      .def_readwrite("groups", &GemmRequest::groups)
      .def_readwrite("stages", &GemmRequest::stages)
      .def_readwrite("buffers", &GemmRequest::buffers)
      .def_readwrite("m_blocks", &GemmRequest::m_blocks)
      .def_readwrite("slices", &GemmRequest::slices)
      .def_readwrite("band", &GemmRequest::band)
      .def_readwrite("workspace_bytes", &GemmRequest::workspace_bytes);
  py::class_<DirectPlan>(module, "DirectPlan")
      .def_property_readonly("fragments",
                             [](const DirectPlan& plan) { return plan.tile.fragments; })
      .def_readonly("splits", &DirectPlan::splits);
  py::class_<DirectRequest>(module, "DirectRequest")
      .def(py::init<>())
      .def_readwrite("direct", &DirectRequest::direct)
      .def_readwrite("fragments", &DirectRequest::fragments)
      .def_readwrite("splits", &DirectRequest::splits);
  module.def("request_direct_plan",
             [](const DirectRequest& request) { plan_control().direct_request = request; });
  module.def("last_direct_plan", [] { return plan_control().last_direct; });

  module.def(
      "plan_gemm",
      [](int64_t batch, int64_t m, int64_t n, int64_t k, bool log_prob, int multiprocessors,
         int max_cluster) {
        return plan_gemm({batch, m, n, k, true, log_prob, true, !log_prob},
                         {multiprocessors, true, max_cluster, true}, {});
      },
      py::arg("batch"), py::arg("m"), py::arg("n"), py::arg("k"), py::arg("log_prob"),
      py::arg("multiprocessors"), py::arg("max_cluster") = kMaxBlocksPerRow);
  // For the compiler's passes: whether aligned half-precision layers would run in our kernel.
  const auto plan_compiled = [](int device, LinearProblem problem) {
    const DeviceFacts facts =
        facts_of(c10::Device(at::kCUDA, static_cast<c10::DeviceIndex>(device)));
    problem.fusable &= facts.wgmma;
    problem.compiled = true;
    return plan_linear(problem, facts, {});
  };
  module.def("fuses_norm_of_sum", [=](int device, int64_t m, int64_t k, int64_t n) {
    LinearProblem problem = linear_problem(m, k, std::array{n}, false, false, true);
    problem.has_norm = problem.plain_norm = true;
    return plan_compiled(device, problem).normalizes;
  });
  module.def(
      "fuses_linear",
      [=](int device, int64_t m, int64_t k, const std::vector<int64_t>& widths, bool gated,
          bool activates, bool adds, bool turns) {
        LinearProblem problem = linear_problem(m, k, widths, gated, activates, adds);
        problem.head_size = turns ? 2 * kBox : 0;
        problem.has_heads = turns;
        return plan_compiled(device, problem).kind == GemmKind::kLinear;
      },
      py::arg("device"), py::arg("m"), py::arg("k"), py::arg("widths"), py::arg("gated"),
      py::arg("activates"), py::arg("adds"), py::arg("turns") = false);
  module.def("fuses_heads", [](int device) {
    return facts_of(c10::Device(at::kCUDA, static_cast<c10::DeviceIndex>(device))).wgmma;
  });
  module.def("decodes", [](int device) {
    return runs_decode_kernels(c10::Device(at::kCUDA, static_cast<c10::DeviceIndex>(device)));
  });
  module.def("outruns_aten_in_halves", &outruns_aten_in_halves);
  module.def("request_gemm_plan",
             [](const GemmRequest& request) { plan_control().gemm_request = request; });
  module.def("last_gemm_plan", [] { return plan_control().last_gemm; });
}

}  // namespace fused_norm
