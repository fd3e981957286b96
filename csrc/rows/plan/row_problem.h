// What a planner needs to know about a launch's rows.
#pragma once

#include <cstdint>

#include "rows/plan/row_variants.h"
#include "rows/rows.h"

namespace fused_norm {

struct RowProblem {
  int64_t rows = 0;
  int64_t width = 0;
  Access access = Access::kAligned;
  int element_size = 0;          // of the first operand
  int streams = 1;               // operands that are read once per row
  int most_streams = 1;          // that the operation can have
  int dense_outputs = 0;         // all of them, if each is contiguous as a whole
  bool across = false;           // see runs_across; of the first operand
  bool result_across = false;    // and of the result
  bool gate_across = false;      // and of a norm's gate
  bool transposable = false;     // see can_transpose
  bool uncommon = false;         // no coarse specialisation matches
  bool heavy = false;            // the operation's kernels all need the registers of general ones
  bool quantizes = false;        // the result is bytes
  bool grouped = false;          // groups of columns are reduced, each within a warp
  bool plain_parameters = true;  // aligned, and the same for all rows
  bool wide_parameters = false;  // which Access::kShifted cannot read
  // Of the specialisation that matches, in fine detail.
  Options options = Options::kSome;
};

// The cheapest access that serves every operand, if those in `wide` may be float32.
Access classify(const Rows& rows, Features wide = {});

// Whether the operand's neighbouring rows are closer in memory than its neighbouring columns.
bool runs_across(const Rows& rows, int slot);

// Whether they are as close as can be.
bool has_adjacent_rows(const Rows& rows, int slot);

// The first `streams` operands are those that are read once per row.
RowProblem describe_problem(const Rows& rows, int streams, Features parameters);

// Whether an input that runs across memory could be transposed into that output, and read there.
bool can_transpose_into(const Rows& rows, int slot, int output);

// Whether the first operand runs across memory, and each streamed one that does could be transposed
// into the output of its number, counted from `first_output`.
bool can_transpose(const Rows& rows, int streams, int first_output);

// How many of the slots from `first` on are present, or 0 if one is not dense.
int count_dense_outputs(const Rows& rows, int first, int slots);

}  // namespace fused_norm
