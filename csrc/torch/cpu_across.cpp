#include "torch/cpu_across.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "rows/cpu/kernels.h"
#include "torch/execute.h"

namespace fused_norm {
namespace {

constexpr int64_t kLine = 64;
constexpr int64_t kFewestRows = 4;
constexpr int64_t kRowsPerLine = 32;
constexpr int64_t kWantedBytes = 24 << 10;  // what stays in L1

void transpose(const cpu::Matrix& source, const cpu::Matrix& target, int64_t rows, int64_t columns,
               DType dtype) {
  static const auto kernel = FN_CPU_KERNEL(cpu_instruction_set(), transpose);
  kernel(source, target, rows, columns, size_of(dtype));
}

bool is_transposable(const Rows& rows, int slot) {
  return rows.features.has(slot) && rows.dtype(slot) <= DType::kFloat32 &&
         has_adjacent_rows(rows, slot) && runs_across(rows, slot);
}

}  // namespace

AcrossBlocks::AcrossBlocks(const Rows& rows, Features outputs)
    : rows_(rows),
      outputs_(outputs),
      reserved_(std::max<int64_t>((rows.width * 8 / kLine + 4) * kLine, cpu::kBlockBytes)) {
  int64_t bytes = 0;  // of a row
  for (int slot = 0; slot < kFirstStatistic; ++slot) {
    if (!is_transposable(rows, slot)) continue;
    across_.set(slot);
    bytes += pitch(slot);
  }
  if (bytes == 0) return;
  const int64_t wanted = ceil_div(ceil_div(kWantedBytes, bytes), kRowsPerLine) * kRowsPerLine;
  const int64_t most = std::min(wanted, (cpu::kCacheBytes - reserved_) / bytes);
  if (std::min<int64_t>(most, rows.extent[0].size) >= kFewestRows) most_rows_ = most;
  cramped_ = most < std::min<int64_t>(kLine / size_of(rows.dtype(0)), rows.extent[0].size);
}

// An odd number of lines, so that a block's rows do not compete for one set of the cache.
int64_t AcrossBlocks::pitch(int slot) const {
  return (ceil_div(rows_.width * size_of(rows_.dtype(slot)), kLine) | 1) * kLine;
}

void AcrossBlocks::load(uint32_t begin, uint32_t end, Rows& block) const {
  const Position first = rows_.locate(begin);
  block.count =
      std::min<int64_t>(most_rows_, std::min(end - begin, rows_.extent[0].size - first.at[0]));
  std::byte* free = cpu::thread_cache() + reserved_;
  for (int slot = 0; slot < kMaxOperands; ++slot) {
    if (!rows_.features.has(slot)) continue;
    Rows::Operand& operand = block.operand[slot];
    operand.data = rows_.address(slot, first);
    if (!across_.has(slot)) continue;
    if (!outputs_.has(slot)) {
      transpose({operand.data, rows_.column_step[slot]}, {free, pitch(slot)}, rows_.width,
                block.count, operand.dtype);
    }
    operand.data = free;
    operand.step[0] = pitch(slot);
    block.column_step[slot] = size_of(operand.dtype);
    free += most_rows_ * pitch(slot);
  }
}

void AcrossBlocks::store(uint32_t begin, const Rows& block) const {
  for (int slot = 0; slot < kFirstStatistic; ++slot) {
    if (!across_.has(slot) || !outputs_.has(slot)) continue;
    transpose({block.operand[slot].data, pitch(slot)},
              {rows_.address(slot, rows_.locate(begin)), rows_.column_step[slot]}, block.count,
              rows_.width, rows_.dtype(slot));
  }
}

bool transpose_into_outputs(Rows& rows, int streams, int first_output) {
  constexpr int64_t kColumns = 1024;  // of a task
  const int64_t pieces = ceil_div(rows.width, kColumns);
  const uint32_t neighbours = rows.extent[0].size;
  bool moved = false;
  for (int slot = 0; slot < streams; ++slot) {
    const int output = first_output + slot;
    if (!is_transposable(rows, slot) || !can_transpose_into(rows, slot, output)) continue;
    at::parallel_for(0, rows.count / neighbours * pieces, 1, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const Position first = rows.locate(task / pieces * neighbours);
        const int64_t column = task % pieces * kColumns;
        const auto start = [&](int of) {
          return rows.address(of, first, column * rows.column_step[of]);
        };
        transpose({start(slot), rows.column_step[slot]},
                  {start(output), rows.operand[output].step[0]},
                  std::min(kColumns, rows.width - column), neighbours, rows.dtype(slot));
      }
    });
    rows.read_from(slot, output);
    moved = true;
  }
  return moved;
}

}  // namespace fused_norm
