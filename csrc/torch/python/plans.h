// Plan inspection, for tests and tuning.
#pragma once

#include <pybind11/pybind11.h>

namespace fused_norm {

void bind_row_plans(pybind11::module_& module);
void bind_gemm_plans(pybind11::module_& module);

}  // namespace fused_norm
