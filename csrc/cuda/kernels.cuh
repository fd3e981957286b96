// Which variants of the row kernel exist.
#pragma once

#include "cuda/io_mixed.cuh"
#include "cuda/io_shifted.cuh"
#include "cuda/io_uniform.cuh"
#include "cuda/kernels.h"
#include "cuda/row_kernel.cuh"

namespace fused_norm::cuda {

// The kernel for the first form, from kForm on, that matches.
template <class Op, template <class, class, Scope> class Holder, class Io, Scope kScope, int kForm>
const void* entry_in_scope(Features features) {
  constexpr bool kGeneral = kForm == kGeneralForm<Op>;
  if constexpr (!has_kernel(Io::kVectors, kScope)) {
    return nullptr;
  } else if constexpr (!kGeneral && !has_special_forms(Io::kWholeVectors, Io::kVectors, kScope)) {
    return entry_in_scope<Op, Holder, Io, kScope, kGeneralForm<Op>>(features);
  } else {
    constexpr Form form = Op::kForms[kForm];
    if constexpr (!kGeneral) {
      if (!form.matches(features))
        return entry_in_scope<Op, Holder, Io, kScope, kForm + 1>(features);
    }
    using Row = Holder<Op, Io, kScope>;
    constexpr int kRegisters =
        register_limit(std::is_same_v<Row, StreamedRow<Op, Io, kScope>>, Io::kWholeVectors,
                       Io::kVectors, kGeneral || Op::kHeavy);
    return reinterpret_cast<const void*>(&row_kernel<Op, Row, form.known, form.set, kRegisters>);
  }
}

template <class Op, template <class, class, Scope> class Holder, class Io, int kForm>
const void* entry(const RowPlan& plan, Features features) {
  if (plan.scope() == Scope::kWarp)
    return entry_in_scope<Op, Holder, Io, Scope::kWarp, kForm>(features);
  if (plan.scope() == Scope::kBlock)
    return entry_in_scope<Op, Holder, Io, Scope::kBlock, kForm>(features);
  return entry_in_scope<Op, Holder, Io, Scope::kCluster, kForm>(features);
}

template <class Op, int kForm, template <class, int> class Io, class T>
const void* resident_entry(const RowPlan& plan, Features features) {
  if (plan.vectors == 1) return entry<Op, ResidentRow, Io<T, 1>, kForm>(plan, features);
  if (plan.vectors == 2) return entry<Op, ResidentRow, Io<T, 2>, kForm>(plan, features);
  if (plan.vectors == 3) return entry<Op, ResidentRow, Io<T, 3>, kForm>(plan, features);
  if constexpr (most_vectors(Io<T, 1>::kLength, Op::kStreamedInputs) == 8) {
    if (plan.vectors == 8) return entry<Op, ResidentRow, Io<T, 8>, kForm>(plan, features);
  }
  return entry<Op, ResidentRow, Io<T, 4>, kForm>(plan, features);
}

template <class, int kVectors>
using AnyMixedIo = MixedIo<kVectors>;

template <class Op, DType kDType>
const void* uniform_kernel(const RowPlan& plan, Features features) {
  using Half = std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>;
  using T = std::conditional_t<kDType == DType::kFloat32, float, Half>;
  if constexpr (!Op::kHeavy) {
    if (plan.slabs > 0) {
      return entry_in_scope<Op, ResidentRow, StagingIo<T, kMaxVectorsPerThread>, Scope::kWarp, 0>(
          features);
    }
    if (plan.access == Access::kShifted) return resident_entry<Op, 0, ShiftedIo, T>(plan, features);
  }
  return resident_entry<Op, 0, AlignedIo, T>(plan, features);
}

template <class Op>
const void* mixed_kernel(const RowPlan& plan) {
  constexpr int kForm = kGeneralForm<Op>;
  if (plan.access == Access::kDouble) return entry<Op, StreamedRow, DoubleIo, kForm>(plan, {});
  if (plan.streaming) return entry<Op, StreamedRow, MixedIo<4>, kForm>(plan, {});
  return resident_entry<Op, kForm, AnyMixedIo, void>(plan, {});
}

}  // namespace fused_norm::cuda
