// Takes a warp's rows of a half-precision result from its registers, through shared memory, to
// global memory.
#pragma once

#include "gemm/sm90/mainloop.cuh"

namespace fused_norm::cuda {

// In both of its writes, pair(i) gives the bits of the i-th of a thread's 16 pairs in a box.
class EpilogueStore {
 public:
  FN_KERNEL EpilogueStore(const GemmPlan& plan, int k, std::byte* shared, int warp)
      : plan_(plan),
        buffers_(shared + plan.staging_offset(k) + warp * plan.buffers * kStagingBytes) {}

  // With TMA, which leaves out what lies outside the matrix.
  template <class Pair>
  FN_KERNEL void write(Pair pair, const Box& target) {
    std::byte* buffer = buffers_ + next_ * kStagingBytes;
    next_ ^= plan_.buffers - 1;
    plan_.buffers == 1 ? ptx::wait_for_boxes<0>() : ptx::wait_for_boxes<1>();
    stage(pair, buffer);
    ptx::publish_to_tma();
    __syncwarp();
    ptx::store_box(*target.map, target.at, buffer);
  }

  // Element by element, for rows `step` bytes apart that TMA cannot address. So many `rows` and
  // `columns` of the result's are left at `start`.
  template <class Pair>
  FN_KERNEL void write(Pair pair, std::byte* start, uint64_t step, int rows, int columns) const {
    stage(pair, buffers_);
    __syncwarp();
    const int column = ptx::pinned(lane());
    start += 2 * column;
#pragma unroll 1
    for (int first = 0; first < kWarpRows; first += 4) {
      uint16_t elements[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        elements[i] = reinterpret_cast<const uint16_t*>(
            swizzled(buffers_, first + i / 2, column / 8 + i % 2 * 4))[column % 8];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i, start += step) {
        ptx::store(start, elements[2 * i], first + i < rows && column < columns);
        ptx::store(start + 2 * kWarpSize, elements[2 * i + 1],
                   first + i < rows && column + kWarpSize < columns);
      }
    }
  }

  // They are free for other uses between close() and the next write.
  FN_KERNEL std::byte* buffers() const { return buffers_; }

  // Shared memory must outlive the copies.
  static FN_KERNEL void close() { ptx::wait_for_boxes<0>(); }

 private:
  static FN_KERNEL int lane() { return threadIdx.x % kWarpSize; }

  template <class Pair>
  static FN_KERNEL void stage(Pair pair, std::byte* buffer) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::store_matrices(swizzled(buffer, lane() % 16, 2 * i + lane() / 16),
                          {pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3)});
    }
  }

  const GemmPlan& plan_;
  std::byte* buffers_;
  int next_ = 0;
};

}  // namespace fused_norm::cuda
