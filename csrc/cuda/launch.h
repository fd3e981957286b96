// Launches kernels. Nothing here synchronises or allocates.
#pragma once

#include "cuda/stream.h"
#include "rows/cuda/kernels.h"
#include "rows/plan/row_plan.h"

namespace fused_norm::cuda {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  dim3 cluster{};
  int shared_bytes = 0;
};

// On Hopper the launch overlaps the kernel before it, so `kernel` must wait_for_previous_kernel.
void launch(const void* kernel, const LaunchShape& shape, void** arguments, const Stream& stream);

// `op` points to the operation that `kernel` was compiled for. Throws if the launch fails.
void launch_rows(const void* kernel, const RowPlan& plan, const void* op, uint32_t rows,
                 const Stream& stream);

// Copies the operand in slot `source` to the one in `target`; see Transposition.
void launch_transpose(const Rows& rows, int source, int target, const Stream& stream);

}  // namespace fused_norm::cuda
