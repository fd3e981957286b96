// Compiles the variants of the row kernel, and finds the one that a plan names.
#pragma once

#include "cuda/io_elements.cuh"
#include "cuda/io_mixed.cuh"
#include "cuda/io_shifted.cuh"
#include "cuda/io_staged.cuh"
#include "cuda/io_uniform.cuh"
#include "cuda/kernels.h"
#include "cuda/row_kernel.cuh"

namespace fused_norm::cuda {

// The kernel for the first form, from the kNext-th on, that is compiled and matches.
template <class Op, class Io, Variant kVariant, int kNext = 0>
const void* entry_for_form(Features features) {
  constexpr bool kGeneral = kNext == kVariant.special_forms(kGeneralForm<Op>);
  constexpr Form form = Op::kForms[kGeneral ? kGeneralForm<Op> : kNext];
  if constexpr (!kGeneral) {
    if (!form.matches(features)) return entry_for_form<Op, Io, kVariant, kNext + 1>(features);
  }
  using Row = std::conditional_t<kVariant.streaming, StreamedRow<Op, Io, kVariant.scope>,
                                 ResidentRow<Op, Io, kVariant.scope>>;
  return reinterpret_cast<const void*>(
      &row_kernel<Op, Row, form.known, form.set, kVariant.registers(kGeneral)>);
}

template <class Op, class Io, Scope kScope, bool kStreaming = false>
const void* entry_in_scope(Features features) {
  constexpr Variant kVariant{Io::kAccess, Io::kLength,         Io::kVectors, kScope,
                             kStreaming,  Op::kStreamedInputs, Op::kHeavy};
  if constexpr (!kVariant.exists()) {
    return nullptr;
  } else {
    return entry_for_form<Op, Io, kVariant>(features);
  }
}

template <class Op, class Io, bool kStreaming = false>
const void* entry(const RowPlan& plan, Features features) {
  switch (plan.scope()) {
    case Scope::kWarp:
      return entry_in_scope<Op, Io, Scope::kWarp, kStreaming>(features);
    case Scope::kBlock:
      return entry_in_scope<Op, Io, Scope::kBlock, kStreaming>(features);
    case Scope::kCluster:
      return entry_in_scope<Op, Io, Scope::kCluster, kStreaming>(features);
    default:
      return entry_in_scope<Op, Io, Scope::kAcross, kStreaming>(features);
  }
}

template <class Op, template <class, int> class Io, class T>
const void* resident_entry(const RowPlan& plan, Features features) {
  if (plan.vectors == 1) return entry<Op, Io<T, 1>>(plan, features);
  if (plan.vectors == 2) return entry<Op, Io<T, 2>>(plan, features);
  if (plan.vectors == 3) return entry<Op, Io<T, 3>>(plan, features);
  if (plan.vectors == 4) return entry<Op, Io<T, 4>>(plan, features);
  return entry<Op, Io<T, 8>>(plan, features);
}

template <class, int kVectors>
using AnyMixedIo = MixedIo<kVectors>;

template <class Op, DType kDType>
const void* uniform_kernel(const RowPlan& plan, Features features) {
  using Half = std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>;
  using T = std::conditional_t<kDType == DType::kFloat32, float, Half>;
  if constexpr (!Op::kHeavy) {
    if (plan.staged()) {
      if (plan.vectors == 2) return entry_in_scope<Op, StagedIo<T, 2>, Scope::kWarp>(features);
      if (plan.vectors == 3) return entry_in_scope<Op, StagedIo<T, 3>, Scope::kWarp>(features);
      return entry_in_scope<Op, StagedIo<T, 4>, Scope::kWarp>(features);
    }
  }
  if (plan.access == Access::kElements) return entry<Op, ElementIo<T>>(plan, features);
  if (plan.access == Access::kShifted) return resident_entry<Op, ShiftedIo, T>(plan, features);
  return resident_entry<Op, AlignedIo, T>(plan, features);
}

template <class Op>
const void* mixed_kernel(const RowPlan& plan, Features features) {
  if (plan.access == Access::kDouble) return entry<Op, DoubleIo, true>(plan, features);
  if (plan.streaming) return entry<Op, MixedIo<kUsualVectors>, true>(plan, features);
  return resident_entry<Op, AnyMixedIo, void>(plan, features);
}

}  // namespace fused_norm::cuda
