#include "cuda/tile.cuh"
#include "rows/cuda/transpose.h"
#include "rows/plan/row_variants.h"

namespace fused_norm::cuda {
namespace {

// Neighbouring lanes read neighbouring rows, and write neighbouring words of one row.
template <int kSize>
__global__ void __launch_bounds__(Transposition::kThreads)
    transpose(const __grid_constant__ Transposition job) {
  constexpr int kRows = Transposition::kRows;
  constexpr int kWords = Transposition::kWords;
  constexpr int kPerWord = 4 / kSize;
  constexpr int kPerThread = kRows * kWords / Transposition::kThreads;
  static_assert(kRows == kWords);
  __shared__ uint32_t tile[kRows][kWords + 1];  // padded against bank conflicts
  __shared__ std::byte* targets[kRows];

  const Rows& rows = job.rows;
  const uint32_t column_tile = job.row_tiles.divide(blockIdx.x);
  const uint32_t first_row = (blockIdx.x - column_tile * job.row_tiles.size) * kRows;
  const int64_t first_column = int64_t{column_tile} * kWords * kPerWord;
  const auto columns = static_cast<int>(min(rows.width - first_column, int64_t{kWords * kPerWord}));
  const int mine = threadIdx.x % kRows;
  const int first = threadIdx.x / kRows * kPerThread;

  const Position row = rows.locate(first_row + mine);
  const int64_t step = rows.column_step[job.source];
  const std::byte* source = rows.address(job.source, row, (first_column + first * kPerWord) * step);
  if (first == 0) targets[mine] = rows.address(job.target, row, first_column * kSize);
  const int readable = first_row + mine < rows.count ? columns - first * kPerWord : 0;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  uint32_t elements[kPerThread * kPerWord];
#pragma unroll
  for (int i = 0; i < kPerThread * kPerWord; ++i, source += step)
    elements[i] = ptx::load_element<kSize>(source, i < readable);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const uint32_t* pair = elements + i * kPerWord;
    tile[mine][first + i] = kSize == 4 ? pair[0] : __byte_perm(pair[0], pair[kPerWord - 1], 0x5410);
  }
  __syncthreads();

  const int left = columns - mine * kPerWord;
  const int writable = left > 0 ? static_cast<int>(rows.count - first_row) - first : 0;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (i >= writable) break;
    std::byte* target = targets[first + i] + mine * 4;
    const uint32_t word = tile[first + i][mine];
    const bool whole = kSize == 4 || (left > 1 && reinterpret_cast<uintptr_t>(target) % 4 == 0);
    ptx::store(target, word, whole);
    if constexpr (kSize == 2) {
      ptx::store(target, static_cast<uint16_t>(word), !whole);
      ptx::store(target + 2, static_cast<uint16_t>(word >> 16), !whole && left > 1);
    }
  }
}

}  // namespace

const void* transpose_kernel_for(int element_size) {
  return reinterpret_cast<const void*>(element_size == 2 ? &transpose<2> : &transpose<4>);
}

}  // namespace fused_norm::cuda
