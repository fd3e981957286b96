// The decode kernel: linear layers that read 1 to 64 rows, at the speed of reading their weights.
#include "gemm/decode/epilogue.cuh"
#include "gemm/decode/launch.h"
#include "gemm/decode/prologue.cuh"

namespace fused_norm::cuda {
namespace {

// Fills the ring. As much as can be is requested before the kernels before this one have ended.
template <class T>
FN_KERNEL Cursor start(const Decode& decode, Ring& ring, const Prologue<T>& prologue) {
  const auto request_weights = [&]<bool kHint>() {
    prologue.template load_parameters<kHint>();
#pragma unroll 1
    for (auto [at, i] = std::pair(Cursor(), 0); i < kDecodeStages; at.advance(decode), ++i)
      ring.load_weights<kHint>(at);
  };
  if (!decode.constant_weights) {
    request_weights.template operator()<true>();
    ptx::wait_for_previous_kernel();
  }
  ptx::let_next_kernel_start();
  if (decode.constant_weights) {
    request_weights.template operator()<false>();
    ptx::wait_for_previous_kernel();
  } else {
    prologue.load_parameters();
  }
  prologue.load_input();
  Cursor next;
#pragma unroll 1
  for (int i = 0; i < kDecodeStages; next.advance(decode), ++i) {
    if (!decode.constant_weights) ring.load_weights(next);
    ring.load_input(next);
    ptx::commit_copies();
  }
  return next;
}

// Three blocks of different kernels should fit on a multiprocessor, unless there are many rows.
template <class T, int kRows>
__global__ void __launch_bounds__(kDecodeThreads, kRows <= 16 ? 3 : 1)
    decode_kernel(const __grid_constant__ Decode decode) {
  extern __shared__ __align__(128) std::byte shared[];
  Ring ring(decode, shared);
  const Prologue<T> prologue(decode, shared);
  Cursor next = start(decode, ring, prologue);
  if (decode.norm.present) {
    ptx::wait_for_copies<kDecodeStages - 1>();
    __syncthreads();
    prologue.normalize();
  }
#pragma unroll 1
  for (Cursor at; at.exists(decode);) {
    const DecodeEpilogue<T, kRows> epilogue(decode, at.task);
    DecodeAccumulator<T, kRows> accumulator(decode);
#pragma unroll 1
    do {
      ptx::wait_for_copies<kDecodeStages - 1>();
      __syncthreads();
      decode.transposed
          ? accumulator.template multiply<true>(ring.input(at), ring.weights(at), at.depth(decode))
          : accumulator.template multiply<false>(ring.input(at), ring.weights(at),
                                                 at.depth(decode));
      at.advance(decode);
      if (next.exists(decode)) {
        __syncthreads();
        ring.load_weights(next);
        ring.load_input(next);
        next.advance(decode);
      }
      ptx::commit_copies();
    } while (at.k != 0);
    epilogue.finish(accumulator, reinterpret_cast<float*>(shared + decode.plan.sums_offset));
  }
}

template <class T>
const void* address(int rows) {
  return reinterpret_cast<const void*>(rows <= 8    ? &decode_kernel<T, 8>
                                       : rows <= 16 ? &decode_kernel<T, 16>
                                       : rows <= 32 ? &decode_kernel<T, 32>
                                                    : &decode_kernel<T, kMaxDecodeRows>);
}

}  // namespace

const void* decode_kernel_for(DType dtype, int rows) {
  return dtype == DType::kBFloat16 ? address<__nv_bfloat16>(rows) : address<__half>(rows);
}

}  // namespace fused_norm::cuda
