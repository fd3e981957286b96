// Plans for rows that run across memory: a team of their own, or a transposition beside the usual
// kernel.
#pragma once

#include "rows/plan/row_plan.h"

namespace fused_norm {

// The rows to a block of Scope::kAcross, or 0 where the other scopes are faster.
int rows_across(const RowProblem& problem, const DeviceFacts& device);

// A block takes `rows` neighbouring rows, and each of its threads a few columns of one.
void shape_across(RowPlan& plan, int rows, const RowProblem& problem, const DeviceFacts& device,
                  const PlanRequest& request);

// Whether the operands that run across memory are first transposed into the outputs, where the rows
// are then computed in place.
bool transposes_first(const RowProblem& problem, const PlanRequest& request);

// Whether a result that runs across memory is computed in a temporary, and then transposed.
bool transposes_last(const RowProblem& problem, const PlanRequest& request);

}  // namespace fused_norm
