// Multiplies tiles. A block's last warp copies boxes into a ring of stages; its other warps, in
// groups of four, multiply them as they arrive.
#pragma once

#include "cuda/gemm/kernels.h"
#include "cuda/gemm/ptx.cuh"

namespace fused_norm::cuda {

// The same in every lane, and known to the compiler to be so.
FN_KERNEL int warp_index() {
  return __shfl_sync(~0U, threadIdx.x / kWarpSize, 0);
}

// With kResident, all of `a` is copied once and the stages hold `b` alone.
template <int kTile, bool kResident>
class Pipeline {
 public:
  FN_KERNEL Pipeline(const GemmArguments& arguments, std::byte* shared)
      : arguments_(arguments),
        plan_(arguments.plan),
        warp_(warp_index()),
        resident_(shared),
        stages_(shared + plan_.resident_bytes(arguments.gemm.k)),
        full_(reinterpret_cast<uint64_t*>(shared + plan_.barriers_offset(arguments.gemm.k))) {
    if (threadIdx.x == blockDim.x - kWarpSize) {
      ptx::prefetch_tensor_map(arguments.maps[Gemm::kA]);
      ptx::prefetch_tensor_map(arguments.maps[Gemm::kB]);
      if (arguments.gemm.has_aligned_result())
        ptx::prefetch_tensor_map(arguments.maps[Gemm::kResult]);
      for (int stage = 0; stage < plan_.stages; ++stage) {
        ptx::mbarrier_init(full_ + stage, 1);
        ptx::mbarrier_init(empty(stage), plan_.warps() * plan_.m_blocks);
      }
      ptx::mbarrier_init(resident_full(), 1);
      ptx::publish_mbarriers();
    }
    __syncthreads();
    settle();
    ptx::wait_for_previous_kernel();
  }

  // A cluster's blocks write to each other's shared memory, so none may be missing.
  FN_KERNEL void settle() const {
    if (kResident || plan_.cluster() == 1) return;
    __syncwarp();
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }

  FN_KERNEL int warp() const { return warp_; }
  FN_KERNEL bool multiplies() const { return warp_ < plan_.warps(); }
  static FN_KERNEL bool copies() { return threadIdx.x == blockDim.x - kWarpSize; }

  FN_KERNEL void copy_resident(const RowBlock& rows, int k_boxes) const {
    ptx::mbarrier_expect(resident_full(), k_boxes * a_bytes());
    for (int k_box = 0; k_box < k_boxes; ++k_box)
      copy_a(rows, resident_ + k_box * a_bytes(), k_box, resident_full());
  }
  FN_KERNEL void await_resident() const { ptx::mbarrier_wait(resident_full(), 0); }

  // What one call of `multiply` will consume.
  FN_KERNEL void copy_tile(const RowBlock& rows, int first_column, int k_boxes) {
#pragma unroll 1
    for (int k_box = 0; k_box < k_boxes; ++k_box, advance()) {
      ptx::mbarrier_wait(empty(stage_), parity_ ^ 1);
      ptx::mbarrier_expect(full_ + stage_, stage_bytes());
      std::byte* b = stage();
      if constexpr (!kResident) copy_a(rows, b + kTile / kBox * kBoxBytes, k_box, full_ + stage_);
#pragma unroll
      for (int box = 0; box < kTile / kBox; ++box) {
        // Two blocks that share `b` each fetch half of it for both.
        if (shares_b() && box % 2 != blockIdx.x % 2) continue;
        copy(Gemm::kB, rows.matrix, b + box * kBoxBytes, first_column + box * kBox, k_box,
             full_ + stage_, shares_b() ? 2 : 1);
      }
    }
  }

  // Dtype and layouts are immediates of the instruction. Branching on them here, one at a time,
  // leaves the rest of a kernel to be compiled once.
  template <bool... kKnown>
  FN_KERNEL void multiply(float (&sums)[kTile / 2], int k_boxes) {
    const Gemm& gemm = arguments_.gemm;
    const bool facts[] = {gemm.batch.dtype(Gemm::kA) == DType::kBFloat16, gemm.k_major(Gemm::kA),
                          gemm.k_major(Gemm::kB)};
    if constexpr (sizeof...(kKnown) == 3) {
      multiply_as<kKnown...>(sums, k_boxes);
    } else if (facts[sizeof...(kKnown)]) {
      multiply<kKnown..., true>(sums, k_boxes);
    } else {
      multiply<kKnown..., false>(sums, k_boxes);
    }
  }

 private:
  template <bool kBFloat16, bool kAKMajor, bool kBKMajor>
  FN_KERNEL void multiply_as(float (&sums)[kTile / 2], int k_boxes) {
    // Sixteen of k are 32 bytes along a row, or 16 rows; a descriptor counts in 16 bytes.
    constexpr int kAStep = kAKMajor ? 2 : 128;
    constexpr int kBStep = kBKMajor ? 2 : 128;
    const int group_offset = warp() / 4 * kBoxBytes;
    int previous = 0;
    int k_box = 0;
    ptx::pin_sums(sums);
#pragma unroll 1
    do {
      const std::byte* a_boxes =
          kResident ? resident_ + k_box * a_bytes() : stage() + kTile / kBox * kBoxBytes;
      const uint64_t a = ptx::matrix_descriptor(a_boxes + group_offset);
      const uint64_t b = ptx::matrix_descriptor(stage());
      ptx::mbarrier_wait(full_ + stage_, parity_);
      const auto take = [&](auto steps) {
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < steps; ++i) {
          ptx::wgmma<kBFloat16, kAKMajor, kBKMajor>(sums, a + i * kAStep, b + i * kBStep,
                                                    k_box > 0 || i > 0);
        }
        ptx::wgmma_commit();
      };
      if (arguments_.gemm.k - k_box * kBox > kBox / 2) {
        take(std::integral_constant<int, kBox / 16>{});
      } else {
        take(std::integral_constant<int, kBox / 32>{});
      }
      ptx::wgmma_wait<1>();
      if (k_box > 0) release(previous);
      previous = stage_;
      advance();
    } while (++k_box < k_boxes);
    ptx::wgmma_wait<0, kBFloat16 * 4 + kAKMajor * 2 + kBKMajor>();
    ptx::pin_sums(sums);
    release(previous);
  }

  FN_KERNEL void release(int stage) const {
    const int lane = threadIdx.x % kWarpSize;
    if (!shares_b()) {
      if (lane == 0) ptx::mbarrier_arrive(empty(stage));
    } else if (lane < 2) {
      ptx::mbarrier_arrive(empty(stage), lane);
    }
  }

  FN_KERNEL void copy_a(const RowBlock& rows, std::byte* target, int k_box,
                        uint64_t* barrier) const {
#pragma unroll 1
    for (int group = 0; group < plan_.groups; ++group) {
      copy(Gemm::kA, rows.matrix, target + group * kBoxBytes, rows.first + group * kBox, k_box,
           barrier, 1);
    }
  }

  // What lies outside the matrix arrives as zeros.
  FN_KERNEL void copy(int slot, const Position& matrix, std::byte* target, int first, int k_box,
                      uint64_t* barrier, int blocks) const {
    const Gemm& gemm = arguments_.gemm;
    const bool k_major = gemm.k_major(slot);
    int at[5] = {k_major ? k_box * kBox : first, k_major ? first : k_box * kBox};
#pragma unroll
    for (int d = 0; d < kMaxRank; ++d)
      at[2 + d] = gemm.batch.operand[slot].step[d] == 0 ? 0 : matrix.at[d];
    ptx::copy_box(target, arguments_.maps[slot], at, barrier, blocks);
  }

  FN_KERNEL bool shares_b() const {
    return !kResident && plan_.m_blocks == 2;
  }
  FN_KERNEL int a_bytes() const {
    return plan_.groups * kBoxBytes;
  }
  FN_KERNEL int stage_bytes() const {
    return GemmPlan::stage_bytes(kTile, kResident ? 0 : plan_.groups);
  }
  FN_KERNEL std::byte* stage() const {
    return stages_ + stage_ * stage_bytes();
  }
  FN_KERNEL uint64_t* empty(int stage) const {
    return full_ + kMaxStages + stage;
  }
  FN_KERNEL uint64_t* resident_full() const {
    return full_ + 2 * kMaxStages;
  }

  FN_KERNEL void advance() {
    if (++stage_ < plan_.stages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  const GemmArguments& arguments_;
  const GemmPlan& plan_;
  int warp_;
  std::byte* resident_;
  std::byte* stages_;
  uint64_t* full_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace fused_norm::cuda
