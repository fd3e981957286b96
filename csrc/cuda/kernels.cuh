// Which variants of the row kernel exist.
#pragma once

#include <iterator>

#include "cuda/io_mixed.cuh"
#include "cuda/io_shifted.cuh"
#include "cuda/io_uniform.cuh"
#include "cuda/kernels.h"
#include "cuda/row_kernel.cuh"

namespace fused_norm::cuda {

template <class Op>
inline constexpr int kGeneralForm = std::size(Op::kForms) - 1;

template <class Op, template <class, class, Scope> class Holder, class Io, Scope kScope, int kForm>
const void* address_of_kernel() {
  constexpr Form form = Op::kForms[kForm];
  using Row = Holder<Op, Io, kScope>;
  constexpr int kRegisters = register_limit(std::is_same_v<Row, StreamedRow<Op, Io, kScope>>,
                                            Io::kWholeVectors, Io::kVectors, kForm == kGeneralForm<Op>);
  return reinterpret_cast<const void*>(&row_kernel<Op, Row, form.known, form.set, kRegisters>);
}

// The kernel for the first form, from kForm on, that matches.
template <class Op, template <class, class, Scope> class Row, class Io, int kForm>
const void* entry(const RowPlan& plan, Features features) {
  if constexpr (kForm < kGeneralForm<Op>) {
    if (plan.general || !Op::kForms[kForm].matches(features)) {
      return entry<Op, Row, Io, kForm + 1>(plan, features);
    }
  }
  // Three vectors a thread would leave a warp's span no whole branch of the reduction's tree.
  if constexpr (Io::kVectors != 3) {
    if (plan.scope() == Scope::kBlock) return address_of_kernel<Op, Row, Io, Scope::kBlock, kForm>();
    if (plan.scope() == Scope::kCluster) return address_of_kernel<Op, Row, Io, Scope::kCluster, kForm>();
  }
  return address_of_kernel<Op, Row, Io, Scope::kWarp, kForm>();
}

template <class Op, int kForm, template <class, int> class Io, class T>
const void* resident_entry(const RowPlan& plan, Features features) {
  if (plan.vectors == 1) return entry<Op, ResidentRow, Io<T, 1>, kForm>(plan, features);
  if (plan.vectors == 2) return entry<Op, ResidentRow, Io<T, 2>, kForm>(plan, features);
  if (plan.vectors == 3) return entry<Op, ResidentRow, Io<T, 3>, kForm>(plan, features);
  return entry<Op, ResidentRow, Io<T, 4>, kForm>(plan, features);
}

template <class, int kVectors>
using AnyMixedIo = MixedIo<kVectors>;

template <class Op, DType kDType>
const void* uniform_kernel(const RowPlan& plan, Features features) {
  using Half = std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>;
  using T = std::conditional_t<kDType == DType::kFloat32, float, Half>;
  if (plan.access == Access::kAligned) {
    return resident_entry<Op, 0, AlignedIo, T>(plan, features);
  }
  return resident_entry<Op, 0, ShiftedIo, T>(plan, features);
}

template <class Op>
const void* mixed_kernel(const RowPlan& plan) {
  constexpr int kForm = kGeneralForm<Op>;
  if (plan.access == Access::kDouble) return entry<Op, StreamedRow, DoubleIo, kForm>(plan, {});
  if (plan.streaming) return entry<Op, StreamedRow, MixedIo<4>, kForm>(plan, {});
  return resident_entry<Op, kForm, AnyMixedIo, void>(plan, {});
}

}  // namespace fused_norm::cuda
