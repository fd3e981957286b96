// Runs a validated row operation on its device.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "gemm/plan/direct_plan.h"
#include "gemm/plan/gemm_plan.h"
#include "rows/plan/layout.h"
#include "rows/plan/row_plan.h"

namespace fused_norm {

// `op` is complete but for the memory that `op.rows` describes. `shape` has no zero.
template <class Op>
void execute(Op& op, std::span<const int64_t> shape, const Operands& operands, c10::Device device);

// The instruction set of the CPU kernels in use.
std::string_view cpu_instruction_set();

// For tests and tuning: what this thread's CUDA launches must honour, and what the last one used.
struct PlanControl {
  PlanRequest request;
  std::optional<RowPlan> last;
  GemmRequest gemm_request;
  std::optional<GemmPlan> last_gemm;
  DirectRequest direct_request;
  std::optional<DirectPlan> last_direct;  // nothing after cuBLAS
};
PlanControl& plan_control();

}  // namespace fused_norm
