// Which variants of the row kernel exist.
#pragma once

#include <array>

#include "cuda/io_mixed.cuh"
#include "cuda/io_uniform.cuh"
#include "cuda/kernels.h"
#include "cuda/row_kernel.cuh"

namespace fused_norm::cuda {

template <class Op>
inline constexpr int kGeneralForm = std::size(Op::kForms) - 1;

// The kernel for the first form, from kForm on, that matches.
template <class Op, template <class, class, Scope> class Row, class Io, int kForm>
const void* entry(const RowPlan& plan, Features features) {
  constexpr Form form = Op::kForms[kForm];
  if constexpr (kForm < kGeneralForm<Op>) {
    if (plan.general || !form.matches(features)) return entry<Op, Row, Io, kForm + 1>(plan, features);
  }
  const std::array by_scope{&row_kernel<Op, Row<Op, Io, Scope::kWarp>, form.known, form.set>,
                            &row_kernel<Op, Row<Op, Io, Scope::kBlock>, form.known, form.set>,
                            &row_kernel<Op, Row<Op, Io, Scope::kCluster>, form.known, form.set>};
  return reinterpret_cast<const void*>(by_scope[static_cast<int>(plan.scope())]);
}

template <class Op, int kForm, class One, class Two, class Four>
const void* resident_entry(const RowPlan& plan, Features features) {
  if (plan.vectors == 1) return entry<Op, ResidentRow, One, kForm>(plan, features);
  if (plan.vectors == 2) return entry<Op, ResidentRow, Two, kForm>(plan, features);
  return entry<Op, ResidentRow, Four, kForm>(plan, features);
}

template <class Op, DType kDType>
const void* uniform_kernel(const RowPlan& plan, Features features) {
  using Half = std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>;
  using T = std::conditional_t<kDType == DType::kFloat32, float, Half>;
  if (plan.access == Access::kAligned) {
    return resident_entry<Op, 0, AlignedIo<T, 1>, AlignedIo<T, 2>, AlignedIo<T, 4>>(plan, features);
  }
  return resident_entry<Op, 0, ShiftedIo<T, 1>, ShiftedIo<T, 2>, ShiftedIo<T, 4>>(plan, features);
}

template <class Op>
const void* mixed_kernel(const RowPlan& plan) {
  constexpr int kForm = kGeneralForm<Op>;
  if (plan.access == Access::kDouble) return entry<Op, StreamedRow, DoubleIo, kForm>(plan, {});
  if (plan.streaming) return entry<Op, StreamedRow, MixedIo<4>, kForm>(plan, {});
  return resident_entry<Op, kForm, MixedIo<1>, MixedIo<2>, MixedIo<4>>(plan, {});
}

}  // namespace fused_norm::cuda
