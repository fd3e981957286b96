// Attention of a few new tokens over a KV cache. It reads only the keys that the mask keeps, and
// those once for up to eight heads of a group.
#include "attention/cuda/chunks.cuh"
#include "attention/cuda/launch.h"

namespace fused_norm::cuda {
namespace {

// Before the kernels before this one have ended, the mask may be stale and is only a hint.
FN_KERNEL void prefetch_cache(const Attention& a, const AttentionTask& task, KeptChunks& chunks) {
  constexpr int kChunks = 2;
  if constexpr (!ptx::kHopper) return;
  chunks.request_mask();
  chunks.read_mask();
  const int key = threadIdx.x % kChunkKeys;
  const HeadArray& cache = threadIdx.x % kWarpSize < kChunkKeys ? a.keys : a.values;
#pragma unroll 1
  for (int i = 0; i < kChunks; ++i) {
    const Chunk chunk = chunks.next(true);
    if ((chunk.kept >> key & 1) == 0) continue;
    const std::byte* row = cache.at(task.batch, task.group, chunk.first + key);
#pragma unroll 1
    for (int offset = 0; offset < 2 * a.head_size; offset += 128) ptx::prefetch_to_l2(row + offset);
  }
}

// One column of a head's result over some keys, not yet divided by the sum of their weights.
struct Part {
  Totals totals;
  float result;
};

// Of part(0) to part(count - 1), for a count of at most eight.
template <class Parts>
FN_KERNEL Part merge_parts(int count, Parts part) {
  Part parts[kDecodeWarps];
  Part all{Totals::none(), 0};
#pragma unroll
  for (int i = 0; i < kDecodeWarps; ++i) {
    parts[i] = i < count ? part(i) : Part{Totals::none(), 0};
    all.totals.maximum = fmaxf(all.totals.maximum, parts[i].totals.maximum);
  }
#pragma unroll
  for (const Part& each : parts) {
    const float factor = each.totals.step_to(all.totals.maximum, kNaturalRate).factor;
    all.totals.sum = fmaf(each.totals.sum, factor, all.totals.sum);
    all.result = fmaf(each.result, factor, all.result);
  }
  return all;
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kDecodeThreads, kWidth == kMaxHeadSize ? 1 : 3)
    attention_kernel(const __grid_constant__ Attention a) {
  using Warp = WarpAttention<T, kWidth>;
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ Totals of_warps[kDecodeWarps][kHeadsPerBlock];
  __shared__ Totals of_block[kHeadsPerBlock];
  const auto memory_of = [](int warp) {
    return shared + kHeadsPerBlock * Warp::kPitch + warp * Warp::kBytes;
  };
  const auto results_of = [&](int warp) { return reinterpret_cast<float*>(memory_of(warp)); };
  const AttentionTask task(a);
  ptx::let_next_kernel_start();
  KeptChunks chunks(a, task);
  prefetch_cache(a, task, chunks);
  ptx::wait_for_previous_kernel();

  chunks.request_mask();
  const bool invalid = take_new_tokens<T, kWidth>(a, task, shared);
  const int warp = threadIdx.x / kWarpSize;
  Warp own(a, task, shared, memory_of(warp));
  own.run(chunks);
  own.hand_over(of_warps[warp], results_of(warp));
  __syncthreads();

  // The warps merge into the first one's memory, and then the blocks of the cluster.
  const int columns = task.heads * kWidth;
  for (int i = threadIdx.x; i < columns; i += blockDim.x) {
    const Part all = merge_parts(
        a.warps, [&](int w) { return Part{of_warps[w][i / kWidth], results_of(w)[i]}; });
    results_of(0)[i] = all.result;
    if (i % kWidth == 0) of_block[i / kWidth] = all.totals;
  }
  ptx::sync_cluster();
  for (int i = task.rank * blockDim.x + threadIdx.x; i < columns; i += a.cluster * blockDim.x) {
    const Part all = merge_parts(a.cluster, [&](int rank) {
      return Part{*ptx::in_block(of_block + i / kWidth, rank),
                  *ptx::in_block(results_of(0) + i, rank)};
    });
    const float result = all.result * reciprocal(divisor_for(all.totals.sum, 1));
    std::byte* head = a.result.at(task.batch, task.first_head + i / kWidth, task.token);
    if (i % kWidth < a.head_size)
      reinterpret_cast<T*>(head)[i % kWidth] = T(invalid ? NAN : result);
  }
  // Shared memory must outlive the other blocks' reads.
  __syncwarp();
  ptx::cluster_arrive();
  ptx::cluster_wait();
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
