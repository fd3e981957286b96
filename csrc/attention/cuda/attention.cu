// Attention of a few new tokens over a KV cache. It reads only the keys that the mask keeps, and
// those once for up to eight heads of a group.
#include "attention/cuda/chunks.cuh"
#include "attention/cuda/launch.h"

namespace fused_norm::cuda {
namespace {

// While the kernels before this one still run, the mask may be stale and is only a hint.
FN_KERNEL void prefetch_cache(const Attention& a, const AttentionTask& task, KeptChunks chunks) {
  const int key = lane_index() % kChunkKeys;
  const HeadArray& cache = lane_index() < kChunkKeys ? a.keys : a.values;
#pragma unroll 1
  for (int i = 0; i < a.hinted_chunks; ++i) {
    const Chunk chunk = chunks.next_near();
    if ((chunk.kept >> key & 1) == 0) continue;
    const std::byte* row = cache.at(task.batch, task.group, chunk.first + key);
#pragma unroll 1
    for (int offset = 0; offset < 2 * a.head_size; offset += 128) ptx::prefetch_to_l2(row + offset);
  }
}

// Up to a width of 128, a block's registers fit beside those of two blocks of a linear layer.
template <class T, int kWidth>
__global__ void __maxnreg__(kWidth == 64    ? 80
                            : kWidth == 128 ? 96
                                            : 160)
    attention_kernel(const __grid_constant__ Attention a) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ int slots[kMaxNewTokens];
  ptx::let_next_kernel_start();
  const AttentionTask task(a);
  const bool has_part = task.part < a.parts;
  KeptChunks chunks(a, task);
  if (has_part) {
    chunks.take_mask(chunks.request_mask());
    prefetch_cache(a, task, chunks);
  }
  Chunk first = chunks.next_near();
  const HeadJob job(a, task, kDecodeWarps - 1 - task.warp);
  NewTokens<T, kWidth> new_tokens(a, shared, slots);
  WarpAttention<T, kWidth> own(a, task, shared);
  const Parts<T, kWidth> parts(a, task, shared + a.parts_offset());

  ptx::wait_for_previous_kernel();
  if (has_part) first = own.start(chunks, first);
  const bool invalid = new_tokens.take(task, job);
  if (has_part) own.run(chunks, first, new_tokens);
  if (has_part) own.hand_over(parts);
  parts.merge(invalid);
}

template <class T>
const void* address(int width) {
  return reinterpret_cast<const void*>(width == 64    ? &attention_kernel<T, 64>
                                       : width == 128 ? &attention_kernel<T, 128>
                                                      : &attention_kernel<T, kMaxHeadSize>);
}

}  // namespace

const void* attention_kernel_for(const Attention& attention) {
  return attention.dtype == DType::kBFloat16 ? address<__nv_bfloat16>(attention.width())
                                             : address<__half>(attention.width());
}

}  // namespace fused_norm::cuda
