// Takes a warp's rows of a half-precision result from its registers, through shared memory, to
// global memory.
#pragma once

#include "cuda/gemm/kernels.h"
#include "cuda/gemm/ptx.cuh"

namespace fused_norm::cuda {

class Outlet {
 public:
  FN_KERNEL Outlet(const GemmArguments& arguments, std::byte* shared, int warp)
      : arguments_(arguments),
        buffers_(shared + arguments.plan.staging_offset(arguments.gemm.k) +
                 warp * arguments.plan.buffers * kStagingBytes) {}

  // pair(i) gives the bits of a fragment's i-th pair. Its corner is (row, column) of `matrix`.
  template <int kTile, class Pair>
  FN_KERNEL void write(Pair pair, const Position& matrix, int row, int column) {
    const Gemm& gemm = arguments_.gemm;
    constexpr int kBoxes = kTile / kBox;
    if (gemm.has_aligned_result()) [[likely]] {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        std::byte* buffer = buffers_ + next_ * kStagingBytes;
        next_ ^= arguments_.plan.buffers - 1;
        arguments_.plan.buffers == 1 ? ptx::wait_for_boxes<0>() : ptx::wait_for_boxes<1>();
        stage(pair, box, buffer);
        ptx::publish_to_copy_engine();
        __syncwarp();
        ptx::store_box(arguments_.maps[Gemm::kResult], column + box * kBox, row, matrix, buffer);
      }
      return;
    }
    std::byte* start = gemm.batch.address(Gemm::kResult, matrix,
                                          row * gemm.row_step[Gemm::kResult] + 2 * int64_t{column});
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      stage(pair, box, buffers_);
      __syncwarp();
      drain(start + box * kBox * 2, gemm.m - row, gemm.n - column - box * kBox);
    }
  }

  // Shared memory must outlive the copies.
  static FN_KERNEL void close() {
    ptx::wait_for_boxes<0>();
  }

 private:
  static FN_KERNEL int lane() {
    return threadIdx.x % kWarpSize;
  }

  // Rows of 64 elements, whose 16-byte pieces are permuted as the copy engine expects.
  static FN_KERNEL std::byte* piece(std::byte* buffer, uint32_t row, uint32_t index) {
    return buffer + row * kBox * 2 + (index ^ row % 8) * 16;
  }

  template <class Pair>
  static FN_KERNEL void stage(Pair pair, int box, std::byte* buffer) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto word = [&](int j) { return pair(16 * box + 4 * i + j); };
      ptx::store_matrices(piece(buffer, lane() % 16, 2 * i + lane() / 16),
                          {word(0), word(1), word(2), word(3)});
    }
  }

  // Element by element. So many `rows` and `columns` of the result's are left at `start`.
  FN_KERNEL void drain(std::byte* start, int rows, int columns) const {
    const uint64_t step = 2U * arguments_.gemm.n;
    const int column = ptx::pinned(lane());
    start += 2 * column;
#pragma unroll 1
    for (int first = 0; first < kWarpRows; first += 4) {
      uint16_t elements[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        elements[i] = reinterpret_cast<const uint16_t*>(
            piece(buffers_, first + i / 2, column / 8 + i % 2 * 4))[column % 8];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i, start += step) {
        ptx::store(start, elements[2 * i], first + i < rows && column < columns);
        ptx::store(start + 2 * kWarpSize, elements[2 * i + 1],
                   first + i < rows && column + kWarpSize < columns);
      }
    }
  }

  const GemmArguments& arguments_;
  std::byte* buffers_;
  int next_ = 0;
};

}  // namespace fused_norm::cuda
