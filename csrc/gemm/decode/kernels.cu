// The decode kernel: linear layers that read 1 to 64 rows, at the speed of reading their weights.
#include "gemm/decode/epilogue.cuh"
#include "gemm/decode/launch.h"
#include "gemm/decode/prologue.cuh"

namespace fused_norm::cuda {
namespace {

// Calls visit(cursor) for a block's first stages, and returns the one after.
template <class Visit>
FN_KERNEL Cursor for_first_stages(const DecodePlan& plan, int count, Visit visit) {
  Cursor at{static_cast<int>(blockIdx.x)};
#pragma unroll 1
  for (; count > 0 && at.exists(plan); at.advance(plan), --count) visit(at);
  return at;
}

// With few rows, blocks of two kernels share a multiprocessor. Room for three would take spills,
// which cost a quarter of the speed or more.
template <class T, int kRows>
__global__ void __launch_bounds__(kDecodeThreads, kRows <= 16 ? 2 : 1)
    decode_kernel(const __grid_constant__ Decode decode) {
  extern __shared__ __align__(128) std::byte shared[];
  const DecodePlan& plan = decode.plan;
  const NormPrologue& norm = decode.norm;
  const uint32_t ring = ptx::shared_address(shared);
  if (decode.constant_weights) ptx::let_next_kernel_start();
  WeightLoader weights(decode, ring);
  const auto fill_ring = [&] {
    return for_first_stages(plan, kDecodeStages, [&](const Cursor& at) { weights.load(at); });
  };
  for_first_stages(plan, plan.hinted_stages, [&](const Cursor& at) { weights.load<true>(at); });
  Cursor next{};
  if (decode.constant_weights) next = fill_ring();
  for (const std::byte* parameter : {norm.weight, norm.bias}) {
    const int offset = threadIdx.x * 32;
    if (parameter != nullptr && offset < 2 * decode.gemm.k) ptx::prefetch_to_l2(parameter + offset);
  }
  const InputLoader<kRows> input(decode, ring);
  DecodeAccumulator<T, kRows> accumulator(decode, ring);
  DecodeEpilogue<T> epilogue(decode);
  epilogue.begin(blockIdx.x);
  ptx::wait_for_previous_kernel();
  if (!decode.constant_weights) {
    ptx::let_next_kernel_start();
    next = fill_ring();
  }

  if (!norm.present) {
    for_first_stages(plan, kDecodeStages, [&](const Cursor& at) { input.load(at); });
  } else if (plan.prologue_vectors == 1) {
    PrologueRow<T, 1>(decode).run(shared + plan.input_offset);
  } else {
    PrologueRow<T, kPrologueVectors>(decode).run(shared + plan.input_offset);
  }
  // One group of copies is awaited for each stage, and the first has the whole ring.
#pragma unroll
  for (int i = 0; i < kDecodeStages; ++i) ptx::commit_copies();

  Cursor at{static_cast<int>(blockIdx.x)};
  while (true) {
    epilogue.request();
    accumulator.clear();
#pragma unroll 1
    do {
      ptx::wait_for_copies<kDecodeStages - 1>();
      __syncthreads();
      accumulator.multiply(at);
      at.advance(plan);
      if (next.exists(plan)) {
        __syncthreads();
        weights.load(next);
        input.load(next);
        next.advance(plan);
      }
      ptx::commit_copies();
    } while (at.slab != 0);
    epilogue.finish(accumulator, reinterpret_cast<float*>(shared + plan.sums_offset));
    if (!at.exists(plan)) return;
    epilogue.begin(at.task);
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
