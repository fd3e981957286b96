// Compiles the variants of the row kernel, and finds the one that a plan names.
#pragma once

#include "rows/cuda/io/elements.cuh"
#include "rows/cuda/io/mixed.cuh"
#include "rows/cuda/io/mixed_vector.cuh"
#include "rows/cuda/io/shifted.cuh"
#include "rows/cuda/io/staged.cuh"
#include "rows/cuda/io/uniform.cuh"
#include "rows/cuda/kernels.h"
#include "rows/cuda/row_kernel.cuh"

namespace fused_norm::cuda {

// The kernel for the first specialisation, from the kNext-th on, that is compiled and matches.
template <class Op, class Io, Variant kVariant, int kNext = 0>
const void* specialized_entry(Features features) {
  constexpr Specialization spec = compiled_specialization<Op>(
      kNext, kNext > 0 && kVariant.has_one_specialization() ? Detail::kNone : kVariant.detail());
  constexpr bool kGeneral = spec == Op::kSpecializations[kGeneralIndex<Op>];
  if constexpr (!kGeneral) {
    if (!spec.matches(features)) return specialized_entry<Op, Io, kVariant, kNext + 1>(features);
  }
  if constexpr (kGeneral && !Io::kStages && !kVariant.has_general_kernel()) {
    return nullptr;
  } else {
    constexpr Scope kScope = kVariant.compiled_scope(kGeneral);
    constexpr bool kFirst = spec == compiled_specialization<Op>(0, kVariant.detail());
    constexpr Options kOptions =
        kGeneral ? Options::kAny : (kFirst ? Options::kFewest : Options::kSome);
    using Row = std::conditional_t<kVariant.streaming, StreamedRow<Op, Io, kScope>,
                                   ResidentRow<Op, Io, kScope>>;
    return reinterpret_cast<const void*>(
        &row_kernel<Op, Row, spec.known, spec.set, kVariant.registers(kOptions)>);
  }
}

template <class Op, class Io, Scope kScope, bool kStreaming = false>
const void* entry_in_scope(Features features) {
  constexpr Variant kVariant{Io::kAccess, Io::kLength,         Io::kVectors, kScope,
                             kStreaming,  Op::kStreamedInputs, Op::kHeavy};
  if constexpr (!kVariant.exists() || (kMinor<Op> && kScope == Scope::kAcross)) {
    return nullptr;
  } else {
    return specialized_entry<Op, Io, kVariant>(features);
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
using AnyMixedIo = std::conditional_t<kVectors == 1, MixedVectorIo, MixedIo<kVectors>>;

template <class Op, DType kDType>
const void* uniform_kernel(const RowPlan& plan, Features features) {
  using Half = std::conditional_t<kDType == DType::kFloat16, __half, __nv_bfloat16>;
  using T = std::conditional_t<kDType == DType::kFloat32, float, Half>;
  if (plan.staged()) {
    if (plan.vectors == 2) return entry_in_scope<Op, StagedIo<T, 2>, Scope::kWarp>(features);
    if (plan.vectors == 3) return entry_in_scope<Op, StagedIo<T, 3>, Scope::kWarp>(features);
    return entry_in_scope<Op, StagedIo<T, 4>, Scope::kWarp>(features);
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
