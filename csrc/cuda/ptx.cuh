// All inline PTX. Hopper's instructions compile to nothing for older cards, whose plans never
// reach them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define FN_HOPPER true
#define FN_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define FN_HOPPER false
#define FN_HOPPER_ASM(...)
#endif

namespace fused_norm::cuda::ptx {

inline constexpr bool kHopper = FN_HOPPER;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
inline constexpr bool kConvertsFloat8 = true;
#else
inline constexpr bool kConvertsFloat8 = false;
#endif

// How memory is cached. Passing L1 by leaves it to the weights of very wide rows, but loses up to
// 7% elsewhere, most where rows share cache lines.
enum class Route { kCached, kPastL1 };

// Zeros unless `wanted`. The predicate is spelled out because a branch here would keep the
// compiler from issuing a thread's loads together. Never ld.global.nc: the compiler may move
// those above wait_for_previous_kernel.
FN_KERNEL uint4 load16(const std::byte* address, bool wanted = true, Route route = Route::kCached) {
  uint4 v{};
#define FN_LOAD16(modifier)                                       \
  asm volatile(                                                   \
      "{ .reg .pred p; setp.ne.u32 p, %5, 0;\n"                   \
      "@p ld.global" modifier ".v4.u32 {%0, %1, %2, %3}, [%4]; }" \
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)                \
      : "l"(address), "r"(uint32_t{wanted}))
  if (route == Route::kPastL1) {
    FN_LOAD16(".L1::no_allocate");
  } else {
    FN_LOAD16("");
  }
#undef FN_LOAD16
  return v;
}

FN_KERNEL void store16(std::byte* address, uint4 v, bool wanted = true,
                       Route route = Route::kCached) {
#define FN_STORE16(modifier)                                               \
  asm volatile(                                                            \
      "{ .reg .pred p; setp.ne.u32 p, %5, 0;\n"                            \
      "@p st" modifier ".v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(address), \
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(uint32_t{wanted}))
  if (route == Route::kCached) {
    FN_STORE16(".global");
  } else {
    FN_STORE16(".global.L1::no_allocate");
  }
#undef FN_STORE16
}

template <class Word>
FN_KERNEL Word load(const std::byte* address, bool wanted) {
  Word word = 0;
#define FN_LOAD(type, constraint)                                                        \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global." type " %0, [%1]; }" \
               : constraint(word)                                                        \
               : "l"(address), "r"(uint32_t{wanted}))
  if constexpr (sizeof(Word) == 2) {
    FN_LOAD("u16", "+h");
  } else if constexpr (sizeof(Word) == 4) {
    FN_LOAD("u32", "+r");
  } else {
    FN_LOAD("u64", "+l");
  }
  return word;
}

// An element of 2 or 4 bytes, in the low bits.
template <int kBytes>
FN_KERNEL uint32_t load_element(const std::byte* address, bool wanted) {
  if constexpr (kBytes == 4) return load<uint32_t>(address, wanted);
  uint32_t word = 0;
  FN_LOAD("u16", "+r");
  return word;
}
#undef FN_LOAD

// In the low byte; ties go to even, the range saturates, and NaN gives zero.
FN_KERNEL uint32_t nearest_int8(float x) {
  uint32_t code;
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(code) : "f"(x));
  return code;
}

// The same value, but nothing computed from it is hoisted out of a loop or a branch.
FN_KERNEL int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class Word>
FN_KERNEL void store(std::byte* address, Word word, bool wanted) {
#define FN_STORE(type, constraint)                                        \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global." type \
               " [%0], %1; }" ::"l"(address),                             \
               constraint(word), "r"(uint32_t{wanted}))
  if constexpr (sizeof(Word) == 2) {
    FN_STORE("u16", "h");
  } else if constexpr (sizeof(Word) == 4) {
    FN_STORE("u32", "r");
  } else {
    FN_STORE("u64", "l");
  }
#undef FN_STORE
}

FN_KERNEL void store_low_byte(std::byte* address, uint32_t word, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u8 [%0], %1; }" ::"l"(address),
               "r"(word), "r"(uint32_t{wanted}));
}

FN_KERNEL void prefetch_to_l2(const std::byte* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// `address` and `bytes` are multiples of 16.
FN_KERNEL void prefetch_to_l2(const std::byte* address, uint32_t bytes) {
  FN_HOPPER_ASM("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

FN_KERNEL uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// An aligned vector, which has arrived when finish_copies_to_shared returns.
FN_KERNEL void copy_to_shared(std::byte* shared, const std::byte* source, bool wanted) {
  FN_HOPPER_ASM(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 16; }" ::"r"(
          shared_address(shared)),
      "l"(source), "r"(uint32_t{wanted}));
}

FN_KERNEL void finish_copies_to_shared() {
  FN_HOPPER_ASM("cp.async.wait_all;" :: : "memory");
}

// Precedes the barrier after which TMA may read what this thread wrote.
FN_KERNEL void publish_to_tma() {
  FN_HOPPER_ASM("fence.proxy.async.shared::cta;" :: : "memory");
}

// Addresses and `bytes` are multiples of 16. The source must stay until finish_copies returns.
FN_KERNEL void copy_to_global(std::byte* target, const std::byte* shared, uint32_t bytes) {
  FN_HOPPER_ASM("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
                "r"(shared_address(shared)), "r"(bytes) : "memory");
}

FN_KERNEL void finish_copies() {
  FN_HOPPER_ASM("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" :: : "memory");
}

// Programmatic dependent launch (PDL): a kernel may start while the one before it still runs, and
// must not touch global memory before this returns.
FN_KERNEL void wait_for_previous_kernel() {
  FN_HOPPER_ASM("griddepcontrol.wait;" :: : "memory");
}

// The same for an `after` that is not zero, which is computed before the wait and not behind it.
FN_KERNEL void wait_for_previous_kernel(uintptr_t after) {
  FN_HOPPER_ASM(
      "{ .reg .pred p; setp.ne.u64 p, %0, 0; @p griddepcontrol.wait; }" ::"l"(after) : "memory");
}

FN_KERNEL void let_next_kernel_start() {
  FN_HOPPER_ASM("griddepcontrol.launch_dependents;");
}

// Makes this thread's mbarrier_init calls visible to the blocks that next pass cluster_wait.
FN_KERNEL void publish_mbarriers() {
  FN_HOPPER_ASM("fence.mbarrier_init.release.cluster;" :: : "memory");
}

FN_KERNEL void cluster_arrive() {
  FN_HOPPER_ASM("barrier.cluster.arrive.relaxed.aligned;" :: : "memory");
}

FN_KERNEL void cluster_wait() {
  FN_HOPPER_ASM("barrier.cluster.wait.aligned;" :: : "memory");
}

FN_KERNEL void mbarrier_init(uint64_t* barrier, uint32_t arrivals) {
  FN_HOPPER_ASM("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
                "r"(arrivals) : "memory");
}

// Arrives, and holds the phase open until `bytes` have been delivered.
FN_KERNEL void mbarrier_expect(uint64_t* barrier, uint32_t bytes) {
  FN_HOPPER_ASM(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes) : "memory");
}

FN_KERNEL void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  FN_HOPPER_ASM(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(shared_address(barrier)),
      "r"(parity) : "memory");
}

// Where block `rank` of the cluster has the shared variable that this block has at `pointer`.
FN_KERNEL uint32_t peer_address(const void* pointer, uint32_t rank) {
  uint32_t address = 0;
  FN_HOPPER_ASM(
      "mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)),
      "r"(rank));
  return address;
}

// Writes block `rank`'s `slot`, and counts the bytes on its `barrier`.
FN_KERNEL void send(float* slot, float value, uint64_t* barrier, uint32_t rank) {
  FN_HOPPER_ASM(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
          peer_address(slot, rank)),
      "f"(value), "r"(peer_address(barrier, rank)) : "memory");
}

FN_KERNEL void send(double* slot, double value, uint64_t* barrier, uint32_t rank) {
  FN_HOPPER_ASM(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f64 [%0], %1, [%2];" ::"r"(
          peer_address(slot, rank)),
      "d"(value), "r"(peer_address(barrier, rank)) : "memory");
}

}  // namespace fused_norm::cuda::ptx
