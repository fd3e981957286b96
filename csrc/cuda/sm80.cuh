// Inline PTX for asynchronous copies and warp-wide matrix instructions. For
// cards before sm_80 they compile to nothing, and no plan reaches them.
#pragma once

#include "rows/cuda/team.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define FN_AMPERE_ASM(...) asm volatile(__VA_ARGS__)
#else
#define FN_AMPERE_ASM(...)
#endif

namespace fused_norm::cuda {

FN_KERNEL int lane_index() {
  return threadIdx.x % kWarpSize;
}

// The shuffle shows the compiler that all lanes have the same.
FN_KERNEL int warp_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
}

}  // namespace fused_norm::cuda

// Addresses in shared memory are those of shared_address.
namespace fused_norm::cuda::ptx {

// These values are computed before what follows, such as a wait, and not where they are used.
template <class... Values>
FN_KERNEL void compute_now(Values&... values) {
  const auto pin = []<class Value>(Value& value) {
    if constexpr (sizeof(Value) == 8) {
      asm volatile("" : "+l"(value));
    } else {
      asm volatile("" : "+r"(value));
    }
  };
  (pin(values), ...);
}

// An aligned vector, or zeros if `exists` is 0.
FN_KERNEL void copy_vector(uint32_t target, const std::byte* source, uint32_t exists) {
  FN_AMPERE_ASM(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0;\n"
      "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }" ::"r"(target),
      "l"(source), "r"(exists) : "memory");
}

// Closes a group of this thread's copies.
FN_KERNEL void commit_copies() {
  FN_AMPERE_ASM("cp.async.commit_group;" :: : "memory");
}

// Until all groups but the last kPending have arrived.
template <int kPending>
FN_KERNEL void wait_for_copies() {
  FN_AMPERE_ASM("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The instruction takes only a constant, so this may wait for more.
FN_KERNEL void wait_for_copies(int pending) {
  if (pending >= 3) return pending >= 5 ? wait_for_copies<5>() : wait_for_copies<3>();
  if (pending == 1) return wait_for_copies<1>();
  pending == 2 ? wait_for_copies<2>() : wait_for_copies<0>();
}

// `byte`, unless it is `wanted`.
FN_KERNEL uint32_t load_byte_from_l2(const std::byte* address, bool wanted, uint32_t byte) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.cg.u8 %0, [%1]; }"
               : "+r"(byte)
               : "l"(address), "r"(uint32_t{wanted}));
  return byte;
}

// As `send` for one float.
FN_KERNEL void send(float4* slot, float4 value, uint64_t* barrier, uint32_t rank) {
  FN_HOPPER_ASM(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(peer_address(slot, rank)),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
      "r"(peer_address(barrier, rank)) : "memory");
}

// Four 8 x 8 matrices of 16-bit elements; lanes 8i to 8i + 7 give the rows of matrix i.
template <bool kTransposed = false>
FN_KERNEL uint4 load_matrices(uint32_t row) {
  uint4 v{};
#define FN_LOAD_MATRICES(modifier)                                 \
  FN_AMPERE_ASM("ldmatrix.sync.aligned.m8n8.x4" modifier           \
                ".shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), \
                "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(row) : "memory")
  if constexpr (kTransposed) {
    FN_LOAD_MATRICES(".trans");
  } else {
    FN_LOAD_MATRICES("");
  }
#undef FN_LOAD_MATRICES
  return v;
}

// An 8 x 8 matrix of which each lane holds a pair.
FN_KERNEL uint32_t transposed(uint32_t pair) {
  FN_AMPERE_ASM("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// d += a b, for 16 rows, 8 columns and 16 of k.
template <class T>
FN_KERNEL void mma(float (&d)[4], uint4 a, uint32_t b_low, uint32_t b_high) {
#define FN_MMA(type)                                                                           \
  FN_AMPERE_ASM(                                                                               \
      "mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                   \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(d[0]),     \
      "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), \
      "r"(b_high))
  if constexpr (std::is_same_v<T, __half>) {
    FN_MMA("f16");
  } else {
    FN_MMA("bf16");
  }
#undef FN_MMA
}

}  // namespace fused_norm::cuda::ptx
