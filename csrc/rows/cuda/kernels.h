// The compiled row kernels, as host code sees them.
#pragma once

#include "core/dtype.h"
#include "rows/plan/row_plan.h"

namespace fused_norm::cuda {

// The part of a plan that the kernel cannot tell from its launch shape.
struct Tuning {
  int prefetch_rows;
  Staging staging;
};

// Each is defined in kernels.cuh and instantiated in a file of its own, to compile in parallel.
template <class Op, DType kDType>
const void* uniform_kernel(const RowPlan& plan, Features features);

template <class Op>
const void* mixed_kernel(const RowPlan& plan, Features features);

// The __global__ function that runs `plan`.
template <class Op>
const void* row_kernel_for(const RowPlan& plan, const Rows& rows) {
  const DType dtype = rows.dtype(0);
  if constexpr (!kMinor<Op>) {
    if (plan.access < Access::kMixed) {
      if (dtype == DType::kFloat16) return uniform_kernel<Op, DType::kFloat16>(plan, rows.features);
      if (dtype == DType::kBFloat16)
        return uniform_kernel<Op, DType::kBFloat16>(plan, rows.features);
      return uniform_kernel<Op, DType::kFloat32>(plan, rows.features);
    }
  }
  return mixed_kernel<Op>(plan, rows.features);
}

}  // namespace fused_norm::cuda
