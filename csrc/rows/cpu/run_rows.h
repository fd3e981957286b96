// Which variants of the CPU row kernel exist.
#pragma once

#include "rows/cpu/kernels.h"
#include "rows/cpu/row.h"
#include "rows/ops/norm.h"

namespace fused_norm::cpu::CPU_CAPABILITY {

// On x86 the baseline serves only processors without AVX2, and is the slowest to compile.
#if defined(FN_WITH_AVX) && !defined(FN_AVX)
inline constexpr bool kSpecializes = false;
#else
inline constexpr bool kSpecializes = true;
#endif

template <class Op, class Io, Specialization kSpecialization, bool kResident>
FN_OUT_OF_LINE void run_as(const Op& shared_op, uint32_t begin, uint32_t end) {
  const Op op = shared_op;  // stores cannot alias a local, so its fields stay in registers
  auto* const values = reinterpret_cast<typename Io::Real*>(thread_cache());
  for (uint32_t index = begin; index < end; ++index) {
    Row<Op, Io, kSpecialization, kResident && Op::kReduces> row(op, index, values);
    op.run(row);
  }
}

// In the first specialisation, from the kNext-th on, that matches. They are exact, as a branch on
// an option in each tile costs a CPU 10 to 25%. A T of void stands for mixed dtypes and strides.
template <class Op, class T, int kNext = 0>
void run_specialized(const Op& op, uint32_t begin, uint32_t end) {
  constexpr bool kMixed = std::is_void_v<T>;
  // Of such calls, only the plain norms' are common enough to pay for the build time.
  constexpr Detail kMixedDetail =
      kSpecializes && std::is_same_v<Op, Norm> ? Detail::kCoarse : Detail::kNone;
  constexpr Specialization kSpec =
      compiled_specialization<Op>(kNext, kMixed ? kMixedDetail : Detail::kExact);
  if constexpr (kSpec != Op::kSpecializations[kGeneralIndex<Op>]) {
    if (!kSpec.matches(op.rows.features)) return run_specialized<Op, T, kNext + 1>(op, begin, end);
  }
  if constexpr (kMixed) {
    run_as<Op, FastestMixedIo, kSpec, true>(op, begin, end);
  } else {
    run_as<Op, UniformIo<T, kSpec>, kSpec, true>(op, begin, end);
  }
}

// float64 and rows wider than the cache are rare, and get the kernels that are quickest to compile.
template <class Op>
[[gnu::flatten]] void run_rows(const Op& op, Access access, uint32_t begin, uint32_t end) {
  constexpr Specialization kGeneral = Op::kSpecializations[kGeneralIndex<Op>];
  if (access == Access::kDouble)
    return run_as<Op, CompactIo<double>, kGeneral, false>(op, begin, end);
  if (op.rows.width * int64_t{sizeof(float)} > kCacheBytes)
    return run_as<Op, CompactIo<float>, kGeneral, false>(op, begin, end);
  if constexpr (kSpecializes) {
    if (access != Access::kMixed) {
      return visit<float>(op.rows.dtype(0),
                          [&]<class T>(T) { run_specialized<Op, T>(op, begin, end); });
    }
  }
  run_specialized<Op, void>(op, begin, end);
}

}  // namespace fused_norm::cpu::CPU_CAPABILITY
