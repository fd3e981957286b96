#ifdef FN_WITH_CUDA
#include "torch/cuda_across.h"

#include <c10/cuda/CUDACachingAllocator.h>

#include "cuda/launch.h"
#include "torch/cuda_stream.h"

namespace fused_norm {
namespace {

// Of the temporary's rows, which are aligned.
int64_t pitch_of(const Rows& rows, int slot) {
  return ceil_div(rows.width * size_of(rows.dtype(slot)), kVectorBytes) * kVectorBytes;
}

}  // namespace

void move_to_outputs(Rows& rows, int streams, int first_output, c10::Device device) {
  const CurrentStream stream(device);
  for (int slot = 0; slot < streams; ++slot) {
    if (!rows.features.has(slot) || !runs_across(rows, slot)) continue;
    const int output = first_output + slot;
    cuda::launch_transpose(rows, slot, output, stream);
    rows.read_from(slot, output);
  }
}

bool TransposedResult::serves(const Rows& rows, int slot) {
  // Which also keeps its steps and its counts within what Rows holds.
  constexpr int64_t kMostBytes = int64_t{1} << 30;
  return has_adjacent_rows(rows, slot) && rows.column_step[slot] <= kMaxStep &&
         pitch_of(rows, slot) <= kMostBytes / rows.count;
}

TransposedResult::TransposedResult(Rows& rows, int slot, c10::Device device) {
  const CurrentStream stream(device);
  const auto pitch = static_cast<uint32_t>(pitch_of(rows, slot));
  const uint32_t neighbours = rows.extent[0].size;
  const uint32_t size = size_of(rows.dtype(slot));
  memory_ = c10::cuda::CUDACachingAllocator::get()->allocate(size_t{pitch} * rows.count);
  const Rows::Operand temporary{
      static_cast<std::byte*>(memory_.get()),
      {pitch, pitch * neighbours, pitch * neighbours * rows.extent[1].size},
      rows.dtype(slot)};

  columns_.width = neighbours;
  columns_.count = rows.count / neighbours * rows.width;
  columns_.extent[0] = Extent::of(rows.width);
  columns_.extent[1] = rows.extent[1];
  columns_.operand[0] = temporary;
  columns_.operand[0].step[0] = size;
  columns_.column_step[0] = pitch;
  columns_.operand[1] = rows.operand[slot];
  columns_.operand[1].step[0] = rows.column_step[slot];
  columns_.column_step[1] = size;

  rows.operand[slot] = temporary;
  rows.column_step[slot] = size;
  rows.end[slot] = reinterpret_cast<uintptr_t>(temporary.data + size_t{pitch} * rows.count);
}

void TransposedResult::deliver() const {
  cuda::launch_transpose(columns_, 0, 1, CurrentStream(memory_.device()));
}

}  // namespace fused_norm
#endif
