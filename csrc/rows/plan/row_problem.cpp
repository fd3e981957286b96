#include "rows/plan/row_problem.h"

#include <algorithm>
#include <utility>

namespace fused_norm {
namespace {

// Whether the operands among `parameters` are float32, beside a first one of half precision.
bool are_wide(const Rows& rows, Features parameters) {
  const Features present{rows.features.bits & parameters.bits};
  bool wide = present.bits != 0 && size_of(rows.dtype(0)) == 2;
  for (int slot = 0; wide && slot < kFirstStatistic; ++slot)
    wide = !present.has(slot) || rows.dtype(slot) == DType::kFloat32;
  return wide;
}

}  // namespace

Access classify(const Rows& rows, Features wide) {
  const DType dtype = rows.dtype(0);
  Access access = Access::kAligned;
  auto address_bits = static_cast<uint64_t>(rows.width * size_of(dtype));
  for (int slot = 0; slot < kFirstStatistic; ++slot) {
    // Every Io takes masks and indices in any layout.
    if (!rows.features.has(slot) || rows.dtype(slot) == DType::kByte) continue;
    if (rows.dtype(slot) == DType::kFloat64) return Access::kDouble;
    const bool quantized = is_quantized(rows.dtype(slot));
    if ((!quantized && !wide.has(slot) && rows.dtype(slot) != dtype) ||
        rows.column_step[slot] != size_of(rows.dtype(slot))) {
      access = Access::kMixed;
    }
    auto bits = reinterpret_cast<uintptr_t>(rows.operand[slot].data);
    for (const uint32_t step : rows.operand[slot].step) bits |= step;
    // The quantised values of one vector are written together.
    address_bits |= quantized ? bits * size_of(dtype) : bits;
  }
  return std::max(access, address_bits % kVectorBytes == 0 ? Access::kAligned : Access::kShifted);
}

int count_dense_outputs(const Rows& rows, int first, int slots) {
  int count = 0;
  for (int slot = first; slot < first + slots; ++slot) {
    if (!rows.features.has(slot)) continue;
    const Rows::Operand& operand = rows.operand[slot];
    bool dense = true;
    int64_t step = rows.width * size_of(operand.dtype);
    uint32_t rest = rows.count;
    for (int d = 0; d < kMaxRank; ++d) {
      const uint32_t size = d < kMaxRank - 1 ? rows.extent[d].size : rest;
      dense = dense && (size == 1 || std::cmp_equal(operand.step[d], step));
      step *= size;
      rest /= size;
    }
    if (!dense) return 0;
    ++count;
  }
  return count;
}

bool runs_across(const Rows& rows, int slot) {
  const Rows::Operand& operand = rows.operand[slot];
  return rows.column_step[slot] > std::max<int64_t>(operand.step[0], size_of(operand.dtype));
}

bool has_adjacent_rows(const Rows& rows, int slot) {
  return std::cmp_equal(rows.operand[slot].step[0], size_of(rows.dtype(slot)));
}

bool can_transpose_into(const Rows& rows, int slot, int output) {
  // An output is either apart from an input or the same as it.
  const auto is_output = [&](const Rows::Operand& other) {
    return other.data == rows.operand[output].data;
  };
  return rows.features.has(output) && rows.dtype(output) == rows.dtype(slot) &&
         rows.column_step[output] == size_of(rows.dtype(slot)) && has_adjacent_rows(rows, slot) &&
         std::ranges::count_if(rows.operand, is_output) == 1;
}

bool can_transpose(const Rows& rows, int streams, int first_output) {
  for (int slot = 0; slot < streams; ++slot) {
    if (rows.features.has(slot) && runs_across(rows, slot) &&
        !can_transpose_into(rows, slot, first_output + slot))
      return false;
  }
  return runs_across(rows, 0);
}

RowProblem describe_problem(const Rows& rows, int streams, Features parameters) {
  const bool wide = are_wide(rows, parameters);
  const Access access = classify(rows, wide ? parameters : Features{});
  RowProblem problem{rows.count, rows.width, access, size_of(rows.dtype(0)), 0, streams};
  for (int slot = 0; slot < streams; ++slot) problem.streams += rows.features.has(slot) ? 1 : 0;
  problem.across = runs_across(rows, 0);
  problem.wide_parameters = wide;
  for (int slot = 0; slot < kFirstStatistic; ++slot) {
    if (!parameters.has(slot) || !rows.features.has(slot)) continue;
    const Rows::Operand& operand = rows.operand[slot];
    problem.plain_parameters &= reinterpret_cast<uintptr_t>(operand.data) % kVectorBytes == 0 &&
                                std::ranges::max(operand.step) == 0;
  }
  return problem;
}

}  // namespace fused_norm
