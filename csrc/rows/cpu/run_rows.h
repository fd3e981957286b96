// Which variants of the CPU row kernel exist.
#pragma once

#include "rows/cpu/kernels.h"
#include "rows/cpu/stages.h"
#include "rows/ops/norm.h"
#include "rows/plan/row_problem.h"

namespace fused_norm::cpu::CPU_CAPABILITY {

// On x86 the baseline serves only processors without AVX2, and is the slowest to compile.
#if defined(FN_WITH_AVX) && !defined(FN_AVX)
inline constexpr bool kSpecializes = false;
#else
inline constexpr bool kSpecializes = true;
#endif

template <class Op>
inline constexpr Specialization kGeneral = Op::kSpecializations[kGeneralIndex<Op>];

// Finishes a row that the stages have cached, in the order of its columns, and found hard.
template <class Op>
FN_OUT_OF_LINE void finish_hard_row(const Op& shared_op, uint32_t index, float* cache) {
  const Op op = shared_op;  // stores cannot alias a local, so its fields stay in registers
  const Block block(op.rows, op.rows.features, index, 1);
  Row<Op, FastestMixedIo, kGeneral<Op>, true> row(op, block, 0, cache);
  row.assume_cached();
  op.run(row);
}

template <class Op, class Io, Specialization kSpecialization>
FN_OUT_OF_LINE void run_in_stages(const Op& shared_op, uint32_t begin, uint32_t end) {
  constexpr bool kNorm = std::is_base_of_v<NormFields, Op>;
  using WholeRow = Row<Op, Io, kSpecialization, true>;
  const Op op = shared_op;
  const Features features = kSpecialization.fold(op.rows.features);
  const int64_t pitch = Block::pitch_for(op.rows.width);
  const uint32_t most = Block::rows_for(op.rows.width);
  auto* const cache = reinterpret_cast<float*>(thread_cache());
  while (begin < end) {
    const Block block(op.rows, features, begin, std::min(most, end - begin));
    Progress progress[Block::kMostRows];
    const auto run = [&]<Stage kStage>() {
      for (int64_t i = 0; i < block.count; ++i) {
        float* const values = cache + i * pitch;
        if (kNorm && kStage > kSquares && progress[i].hard) [[unlikely]] {
          if constexpr (kNorm && kStage == kStore) {
            for (float* tile = values; tile < values + pitch; tile += Io::kSize)
              Io::to_column_order(Io::Tile::load(tile)).store(tile);
            finish_hard_row(shared_op, begin + i, values);
          }
          continue;
        }
        RowStage<WholeRow, kStage> row(WholeRow(op, block, i, values), progress[i]);
        op.run(row);
      }
    };
    if constexpr (!kNorm) run.template operator()<kMax>();
    run.template operator()<kSum>();
    if constexpr (kNorm) run.template operator()<kSquares>();
    if constexpr (std::is_same_v<Op, ServingNorm>) run.template operator()<kMagnitude>();
    run.template operator()<kStore>();
    begin += block.count;
  }
}

template <class Op, class Io, Specialization kSpecialization, bool kResident>
FN_OUT_OF_LINE void run_row_by_row(const Op& shared_op, uint32_t begin, uint32_t end) {
  const Op op = shared_op;
  auto* const cache = reinterpret_cast<typename Io::Real*>(thread_cache());
  while (begin < end) {
    const Block block(op.rows, kSpecialization.fold(op.rows.features), begin, 1);
    Row<Op, Io, kSpecialization, kResident && Op::kReduces> row(op, block, 0, cache);
    op.run(row);
    ++begin;
  }
}

template <class Op, class Io, Specialization kSpecialization>
void run_resident(const Op& op, uint32_t begin, uint32_t end) {
  if constexpr (!Io::kCompact &&
                (std::is_base_of_v<NormFields, Op> || std::is_base_of_v<Softmax, Op>)) {
    run_in_stages<Op, Io, kSpecialization>(op, begin, end);
  } else {
    run_row_by_row<Op, Io, kSpecialization, true>(op, begin, end);
  }
}

// In the first specialisation that matches, from the kNext-th on, or else in `otherwise`.
template <class Op, Detail kDetail, int kNext = 0>
void specialize(const Op& op, auto run, auto otherwise) {
  constexpr Specialization kSpec = compiled_specialization<Op>(kNext, kDetail);
  if constexpr (kSpec == kGeneral<Op>) {
    otherwise();
  } else if (kSpec.matches(op.rows.features)) {
    run.template operator()<kSpec>();
  } else {
    specialize<Op, kDetail, kNext + 1>(op, run, otherwise);
  }
}

// Specialisations are exact, as a branch on an option in each tile costs a CPU 10 to 25%.
template <class Op, class T>
void run_uniform(const Op& op, uint32_t begin, uint32_t end) {
  const auto run = [&]<Specialization kSpec>() {
    run_resident<Op, UniformIo<T, kSpec>, kSpec>(op, begin, end);
  };
  specialize<Op, Detail::kExact>(op, run, [&] { run.template operator()<kGeneral<Op>>(); });
}

// Only the plain norms are called so often with mixed dtypes or strides that specialisations pay
// for their build time. Rows are `wide` if only their parameters differ, by being float32.
template <class Op>
void run_mixed(const Op& op, bool wide, uint32_t begin, uint32_t end) {
  const auto run = [&]<Specialization kSpec>() {
    run_resident<Op, FastestMixedIo, kSpec>(op, begin, end);
  };
  const auto run_general = [&] { run.template operator()<kGeneral<Op>>(); };
  if constexpr (kSpecializes && std::is_same_v<Op, Norm>) {
    const auto run_fastest = [&]<Specialization kSpec>() {
      if (!wide) return run.template operator()<kSpec>();
      op.rows.dtype(0) == DType::kBFloat16
          ? run_resident<Op, WideParameterIo<at::BFloat16, kSpec>, kSpec>(op, begin, end)
          : run_resident<Op, WideParameterIo<at::Half, kSpec>, kSpec>(op, begin, end);
    };
    specialize<Op, Detail::kCoarse>(op, run_fastest, run_general);
  } else {
    run_general();
  }
}

// float64 and rows wider than the cache are rare, and get the kernels that are quickest to compile.
template <class Op>
[[gnu::flatten]] void run_rows(const Op& op, const RowProblem& problem, uint32_t begin,
                               uint32_t end) {
  const Access access = problem.access;
  if (access == Access::kDouble)
    return run_row_by_row<Op, CompactIo<double>, kGeneral<Op>, false>(op, begin, end);
  if (op.rows.width * int64_t{sizeof(float)} > kCacheBytes)
    return run_row_by_row<Op, CompactIo<float>, kGeneral<Op>, false>(op, begin, end);
  if constexpr (kSpecializes) {
    if (access != Access::kMixed && !problem.wide_parameters) {
      return visit<float>(op.rows.dtype(0),
                          [&]<class T>(T) { run_uniform<Op, T>(op, begin, end); });
    }
  }
  run_mixed(op, access != Access::kMixed, begin, end);
}

}  // namespace fused_norm::cpu::CPU_CAPABILITY
