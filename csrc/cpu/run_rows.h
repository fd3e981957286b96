// Which variants of the CPU row kernel exist.
#pragma once

#include "cpu/kernels.h"
#include "cpu/row.h"

namespace fused_norm::cpu::CPU_CAPABILITY {

// On x86 the baseline serves only processors without AVX2, and is the slowest to compile.
#if defined(FN_WITH_AVX) && !defined(CPU_CAPABILITY_AVX2) && !defined(CPU_CAPABILITY_AVX512)
inline constexpr bool kSpecializes = false;
#else
inline constexpr bool kSpecializes = true;
#endif

template <class Op, class Io, int kForm, bool kResident>
FN_OUT_OF_LINE void run_as(const Op& shared_op, uint32_t begin, uint32_t end) {
  const Op op = shared_op;  // stores cannot alias a local, so its fields stay in registers
  auto* const values = reinterpret_cast<typename Io::Real*>(thread_cache());
  for (uint32_t index = begin; index < end; ++index) {
    Row<Op, Io, Op::kForms[kForm], kResident> row(op, index, values);
    op.run(row);
  }
}

template <class Op, class Io, int kForm>
void run_in_form(const Op& op, uint32_t begin, uint32_t end) {
  const bool wide = op.rows.width > kCacheBytes / static_cast<int>(sizeof(typename Io::Real));
  if constexpr (kForm < kGeneralForm<Op>) {
    if (wide || !Op::kForms[kForm].matches(op.rows.features)) {
      return run_in_form<Op, Io, kForm + 1>(op, begin, end);
    }
  } else if (wide) {
    return run_as<Op, Io, kForm, false>(op, begin, end);
  }
  run_as<Op, Io, kForm, true>(op, begin, end);
}

template <class Op>
[[gnu::flatten]] void run_rows(const Op& op, Access access, uint32_t begin, uint32_t end) {
  constexpr int kGeneral = kGeneralForm<Op>;
  if (access == Access::kDouble) return run_in_form<Op, MixedIo<double>, kGeneral>(op, begin, end);
  if constexpr (kSpecializes || !Op::kHeavy) {
    if (access != Access::kMixed) {
      constexpr int kFirst = kSpecializes ? 0 : kGeneral;
      return visit<float>(op.rows.dtype(0), [&]<class T>(T) {
        run_in_form<Op, UniformIo<T>, kFirst>(op, begin, end);
      });
    }
  }
  run_in_form<Op, MixedIo<float>, kGeneral>(op, begin, end);
}

}  // namespace fused_norm::cpu::CPU_CAPABILITY
