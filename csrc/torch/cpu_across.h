// On the CPU, an operand whose neighbouring rows lie next to each other in memory would be read
// element by element. Blocks of its rows are transposed in the thread's cache instead or,
// if the rows are too wide for that, all of them into an output.
#pragma once

#include "rows/rows.h"

namespace fused_norm {

class AcrossBlocks {
 public:
  // `outputs` has the slots that are written.
  AcrossBlocks(const Rows& rows, Features outputs);

  // Of a block. Zero if there is no such operand, or no room for a block.
  int64_t most_rows() const { return most_rows_; }

  // Whether a block would use only a part of each cache line, which the next then fetches again.
  bool is_cramped() const { return cramped_; }

  // Makes `block` describe the next rows from `begin` on, and fetches those that it reads.
  void load(uint32_t begin, uint32_t end, Rows& block) const;

  // Puts what was written to `block` in its place.
  void store(uint32_t begin, const Rows& block) const;

 private:
  int64_t pitch(int slot) const;

  const Rows& rows_;
  Features outputs_;
  Features across_;
  int64_t reserved_;  // for the row kernel
  int64_t most_rows_ = 0;
  bool cramped_ = false;
};

// Transposes the first `streams` operands into the outputs of their numbers, counted from
// `first_output`, where that is possible, and makes `rows` read them there. Says whether any moved.
bool transpose_into_outputs(Rows& rows, int streams, int first_output);

}  // namespace fused_norm
