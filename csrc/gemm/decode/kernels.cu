// The decode kernel: linear layers that read 1 to 64 rows, at the speed of reading their weights.
#include "gemm/decode/epilogue.cuh"
#include "gemm/decode/launch.h"
#include "gemm/decode/prologue.cuh"

namespace fused_norm::cuda {
namespace {

// The producers fill a stage and say that it is full; the consumers say when it is empty again.
__shared__ ptx::Barrier full[kMaxStages];
__shared__ ptx::Barrier empty[kMaxStages];

// Before the wait, asking L2 is always safe. A thread asks for the start of one of the first task's
// weight rows, and for a piece of the norm's parameters.
FN_KERNEL void hint_weights(const Decode& decode) {
  const DecodePlan& plan = decode.plan;
  const int offset = threadIdx.x * 32;
  for (const std::byte* parameter : {decode.norm.weight, decode.norm.bias}) {
    if (parameter != nullptr && offset < 2 * decode.gemm.k) ptx::prefetch_to_l2(parameter + offset);
  }
  const int group =
      threadIdx.x / kWarpSize + threadIdx.x % kWarpSize / kGroupColumns * kDecodeWarps;
  if (plan.hinted_bytes == 0 || group >= plan.groups) return;
  const auto [index, first] =
      decode.gemm.place<kGroupColumns>((blockIdx.x * plan.groups + group) * kGroupColumns);
  const Linear::Layer& layer = decode.gemm.layer[index];
  const int column = first + threadIdx.x % kGroupColumns;
  if (column < layer.n)
    ptx::prefetch_to_l2(layer.weight.data + column * layer.weight.step, plan.hinted_bytes);
}

FN_KERNEL void wait_for_input(const Decode& decode) {
  ptx::wait_for_previous_kernel();
  if (!decode.constant_weights) ptx::let_next_kernel_start();
}

template <int kRows>
FN_KERNEL void produce(const Decode& decode, uint32_t ring) {
  const DecodePlan& plan = decode.plan;
  WeightLoader weights(decode, ring);
  const InputLoader<kRows> input(decode, ring);
  const Cursor first{static_cast<int>(blockIdx.x)};
  // Constant weights run a whole ring ahead of the input at first.
  const int ahead = decode.constant_weights ? plan.stages : 0;
  Cursor at = first;
#pragma unroll 1
  for (int i = 0; i < ahead && at.exists(plan); at.advance(plan), ++i) weights.load(at);
  wait_for_input(decode);
  at = first;
#pragma unroll 1
  for (int i = 0; at.exists(plan); at.advance(plan), ++i) {
    if (i >= ahead) {
      empty[at.slot].wait(at.parity ^ 1);
      weights.load(at);
    }
    input.load(at);
    full[at.slot].arrive_after_copies();
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

template <class T, int kRows>
FN_KERNEL void consume(const Decode& decode, std::byte* shared) {
  const DecodePlan& plan = decode.plan;
  hint_weights(decode);
  DecodeAccumulator<T, kRows> accumulator(decode, ptx::shared_address(shared));
  DecodeEpilogue<T> epilogue(decode);
  epilogue.begin(blockIdx.x);
  wait_for_input(decode);
  if (decode.norm.present) {
    plan.prologue_vectors == 1
        ? PrologueRow<T, 1>(decode).run(shared + plan.input_offset)
        : PrologueRow<T, kPrologueVectors>(decode).run(shared + plan.input_offset);
    sync_consumers();
  }
  Cursor at{static_cast<int>(blockIdx.x)};
  while (true) {
    epilogue.request();
    accumulator.clear();
#pragma unroll 1
    do {
      full[at.slot].wait(at.parity);
      accumulator.multiply(at);
      __syncwarp();
      if (threadIdx.x % kWarpSize == 0) empty[at.slot].arrive();
      at.advance(plan);
    } while (at.slab != 0);
    epilogue.finish(accumulator, reinterpret_cast<float*>(shared + plan.sums_offset));
    if (!at.exists(plan)) return;
    epilogue.begin(at.task);
    sync_consumers();
  }
}

// With few rows, blocks of two kernels share a multiprocessor.
template <class T, int kRows>
__global__ void __launch_bounds__(kDecodeThreads + kProducerThreads, kRows <= 16 ? 2 : 1)
    decode_kernel(const __grid_constant__ Decode decode) {
  extern __shared__ __align__(128) std::byte shared[];
  if (decode.constant_weights) ptx::let_next_kernel_start();
  if (threadIdx.x < kMaxStages) {
    full[threadIdx.x].initialize(kProducerThreads);
    empty[threadIdx.x].initialize(kDecodeWarps);
  }
  __syncthreads();
  if (threadIdx.x < kDecodeThreads) {
    consume<T, kRows>(decode, shared);
  } else {
    produce<kRows>(decode, ptx::shared_address(shared));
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
