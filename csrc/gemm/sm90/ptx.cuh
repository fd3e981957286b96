// The inline PTX that only the GEMM kernels use: TMA and WGMMA (sm_90a).
#pragma once

#include <cuda.h>

#include "cuda/sm80.cuh"
#include "rows/rows.h"

namespace fused_norm::cuda::ptx {

FN_KERNEL void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box at `at` and counts its bytes on `barrier`. With more than one of `blocks`, it
// does both in each of the cluster's first `blocks` blocks.
FN_KERNEL void copy_box(void* target, const CUtensorMap& map, const int (&at)[5], uint64_t* barrier,
                        int blocks) {
#define FN_COPY_BOX(modifier, more)                                                            \
  asm volatile(                                                                                \
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" modifier   \
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2]" more ";" ::"r"(shared_address(target)),        \
      "l"(&map), "r"(shared_address(barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), \
      "r"(at[4]), "h"(static_cast<uint16_t>((1 << blocks) - 1))                                \
      : "memory")
  if (blocks == 1) {
    FN_COPY_BOX("", "");
  } else {
    FN_COPY_BOX(".multicast::cluster", ", %8");
  }
#undef FN_COPY_BOX
}

FN_KERNEL void prefetch_box(const CUtensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %3, %3}];" ::"l"(&map),
               "r"(column), "r"(row), "r"(0));
}

// One lane of the warp, always the same, sends a box to `at`, less what lies outside the tensor.
FN_KERNEL void store_box(const CUtensorMap& map, const int (&at)[5], const void* source) {
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff;\n"
      "@p cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];\n"
      "cp.async.bulk.commit_group; }" ::"l"(&map),
      "r"(shared_address(source)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

// Until no more than kPending of this thread's boxes are still being read.
template <int kPending>
FN_KERNEL void wait_for_boxes() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

FN_KERNEL void mbarrier_arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

FN_KERNEL void mbarrier_arrive(uint64_t* barrier, uint32_t rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(barrier, rank))
               : "memory");
}

// These four pass L1 by, so that blocks can wait for each other's values.
FN_KERNEL void post(double2* slot, double2 value) {
  asm volatile("st.relaxed.gpu.global.v2.f64 [%0], {%1, %2};" ::"l"(slot), "d"(value.x),
               "d"(value.y));
}
// To shared memory, where it has arrived when finish_copies_to_shared returns.
FN_KERNEL void poll(double2* copy, const double2* slot) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(copy)), "l"(slot)
               : "memory");
}
FN_KERNEL void post(uint64_t* flag, uint64_t value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}
FN_KERNEL uint64_t acquire(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// A move that stays in its branch, where the compiler would index an array in local memory.
FN_KERNEL void move(float& target, float value) {
  asm volatile("mov.f32 %0, %1;" : "=f"(target) : "f"(value));
}

// Four 8 x 8 matrices of 16-bit elements; lanes 8i to 8i + 7 give the rows of matrix i.
FN_KERNEL void store_matrices(void* row, uint4 words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
      : "memory");
}

FN_KERNEL void store_transposed_matrices(void* row, uint4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// Named barriers, for so many `threads` of a block. Number 0 is that of __syncthreads.
FN_KERNEL void barrier_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
FN_KERNEL void barrier_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// A whole warpgroup changes how many registers each of its threads has.
template <int kCount>
FN_KERNEL void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
FN_KERNEL void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

FN_KERNEL void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

FN_KERNEL void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits with different tags are not merged. Merging one that ends several branches would put moves
// before it, and the compiler would then serialise every WGMMA.
template <int kPending, int kTag = 0>
FN_KERNEL void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0; // %1" ::"n"(kPending), "n"(kTag) : "memory");
}

// Keeps the compiler from moving uses of the accumulator across the asynchronous WGMMA.
template <int kCount>
FN_KERNEL void pin_accumulator(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// Describes boxes of 64 rows of 128 swizzled bytes: 1024 bytes to 8 rows, 8192 to the next box.
FN_KERNEL uint64_t matrix_descriptor(const void* boxes) {
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | (8192 / 16) << 16;
  return kLayout | (shared_address(boxes) & 0x3ffff) / 16;
}

// clang-format off
#define FN_SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                     "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FN_SUMS_32(i) FN_SUMS_8(i), FN_SUMS_8(i + 8), FN_SUMS_8(i + 16), FN_SUMS_8(i + 24)
#define FN_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define FN_TO_29 FN_TEN() FN_TEN(1) FN_TEN(2)
#define FN_TO_59 FN_TO_29 FN_TEN(3) FN_TEN(4) FN_TEN(5)
#define FN_TO_89 FN_TO_59 FN_TEN(6) FN_TEN(7) FN_TEN(8)
#define FN_TO_119 FN_TO_89 FN_TEN(9) FN_TEN(10) FN_TEN(11)
#define FN_WGMMA_AS(type, n, sums, operands, ...)                                          \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " operands(FN_FLAG) ", 0;\n"                 \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" sums "}, " \
               operands(FN_REST) "; }"                                                      \
               : __VA_ARGS__                                                               \
               : "r"(uint32_t{accumulate}), "l"(a), "l"(b), "n"(int{!kAKMajor}), "n"(int{!kBKMajor}))
#define FN_WGMMA(...) \
  if constexpr (kBFloat16) { FN_WGMMA_AS("bf16", __VA_ARGS__); } else { FN_WGMMA_AS("f16", __VA_ARGS__); }
#define FN_FLAG(flag, a, b, ta, tb) "%" #flag
#define FN_REST(flag, a, b, ta, tb) "%" #a ", %" #b ", p, 1, 1, %" #ta ", %" #tb
#define FN_AFTER_32(use) use(32, 33, 34, 35, 36)
#define FN_AFTER_64(use) use(64, 65, 66, 67, 68)
#define FN_AFTER_96(use) use(96, 97, 98, 99, 100)
#define FN_AFTER_128(use) use(128, 129, 130, 131, 132)

// d (+)= a b for 64 rows, 2 * kCount columns and 16 of k.
template <bool kBFloat16, bool kAKMajor, bool kBKMajor, int kCount>
FN_KERNEL void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulate) {
  if constexpr (kCount == 32) {
    FN_WGMMA(64, FN_TO_29 "%30,%31", FN_AFTER_32, FN_SUMS_32(0))
  } else if constexpr (kCount == 64) {
    FN_WGMMA(128, FN_TO_59 "%60,%61,%62,%63", FN_AFTER_64, FN_SUMS_32(0), FN_SUMS_32(32))
  } else if constexpr (kCount == 96) {
    FN_WGMMA(192, FN_TO_89 "%90,%91,%92,%93,%94,%95", FN_AFTER_96, FN_SUMS_32(0), FN_SUMS_32(32),
             FN_SUMS_32(64))
  } else {
    FN_WGMMA(256, FN_TO_119 "%120,%121,%122,%123,%124,%125,%126,%127", FN_AFTER_128,
             FN_SUMS_32(0), FN_SUMS_32(32), FN_SUMS_32(64), FN_SUMS_32(96))
  }
}
// clang-format on

}  // namespace fused_norm::cuda::ptx
