#include "gemm/epilogue/merge_lanes.cuh"
#include "gemm/sm90/head_kernels.h"
#include "gemm/sm90/sm90a.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gemm/epilogue/head_draw.cuh"
#include "gemm/epilogue/head_merge.cuh"
#include "gemm/epilogue/head_score.cuh"
#include "gemm/epilogue/head_select.cuh"
#endif

namespace fused_norm::cuda {
namespace {

using Goal = Head::Goal;

template <Goal kGoal>
__global__ void FN_BOUNDS(3 * kGroupThreads)
    head_kernel(const __grid_constant__ HeadArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (kGoal == Goal::kScore) run_gemm<Score<kSliceTile>>(arguments);
  if constexpr (kGoal == Goal::kDraw) run_gemm<Draw>(arguments);
  if constexpr (kGoal == Goal::kSelect) run_gemm<Select>(arguments);
#endif
}

__global__ void FN_BOUNDS(3 * kGroupThreads)
    score_ping_pong_kernel(const __grid_constant__ HeadArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_gemm<HeadPingPong<Score<kLongSide>>>(arguments);
#endif
}

// The kernels around the GEMM are short, and the next one's start can overlap all of theirs.
FN_KERNEL void begin_short_kernel() {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
}

__global__ void FN_BOUNDS(TokenGather::kTokensPerBlock* kWarpSize)
    gather_tokens_kernel(const __grid_constant__ TokenGather gather) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // Each block counts the live tokens itself: all in the low half, those before it in the high one.
  __shared__ int counts[kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int first = blockIdx.x * TokenGather::kTokensPerBlock;
  const auto is_live = [&](int token) {
    return token < gather.tokens && gather.targets[token] != gather.ignore_index;
  };
  begin_short_kernel();
  const bool own = is_live(first + lane);
  int count = 0;
#pragma unroll
  for (int base = 0; base < TokenGather::kMaxTokens; base += kWarpSize * kWarpSize) {
    const int token = base + threadIdx.x;
    if (is_live(token)) count += token < first ? 0x10001 : 1;
  }
  counts[warp] = __reduce_add_sync(kAllLanes, count);
  __syncthreads();
  count = __reduce_add_sync(kAllLanes, counts[lane]);
  const int all = count & 0xffff;
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    LiveTokens live = gather.schedules[ceil_div(all, TokenGather::kStep)];
    live.count = all;
    *gather.live = live;
  }
  const uint32_t of_block = __ballot_sync(kAllLanes, own);
  if (all == gather.tokens || (of_block >> warp & 1) == 0) return;

  const int row = (count >> 16) + __popc(of_block & ((1U << warp) - 1));
  if (lane == 0) gather.order[row] = first + warp;
  const std::byte* source = gather.rows + (first + warp) * gather.row_step;
  std::byte* target = gather.packed + int64_t{row} * gather.row_bytes;
  constexpr int kTogether = 8;
  constexpr int kStep = kWarpSize * 16;
  for (int start = lane * 16; start < gather.row_bytes; start += kTogether * kStep) {
    uint4 vectors[kTogether];
#pragma unroll
    for (int i = 0, at = start; i < kTogether; ++i, at += kStep)
      vectors[i] = ptx::load16(source + at, at < gather.row_bytes);
#pragma unroll
    for (int i = 0, at = start; i < kTogether; ++i, at += kStep)
      ptx::store16(target + at, vectors[i], at < gather.row_bytes);
  }
#endif
}

__global__ void clear_bounds_kernel(const __grid_constant__ Head head) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  begin_short_kernel();
  if (index < head.tokens * Head::kMaxK) head.bounds[index] = kNoBound;
#endif
}

// Every card runs this one, after the workspace too.
__global__ void merge_partials_kernel(const __grid_constant__ PartialsMerge arguments) {
  constexpr int kTogether = Head::kMaxSlices / kWarpSize;
  const auto& [merge, live] = arguments;
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  begin_short_kernel();
  if (token >= merge.tokens) return;
  Partial all;
  if (live != nullptr && merge.targets[token] == merge.ignore_index) {
    all.totals = {0, 1};  // which makes all its results 0
  } else {
    const int64_t slices = live == nullptr ? merge.slices : live->slices;
    for (int64_t first = threadIdx.x; first < slices; first += kTogether * kWarpSize) {
      Partial parts[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int64_t slice = first + i * kWarpSize;
        if (slice < slices) parts[i] = merge.partials[slice * merge.tokens + token];
      }
#pragma unroll
      for (const Partial& part : parts) all = all.merged(part);
    }
    all = merge_partials<kWarpSize>(all);
  }
  if (threadIdx.x == 0) merge.finish(token, all);
}

__global__ void merge_boxes_kernel(const __grid_constant__ Head head) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int token = blockIdx.x * blockDim.y + threadIdx.y;
  begin_short_kernel();
  if (token < head.tokens) Choice(head, token).draw_from_boxes();
#endif
}

__global__ void FN_BOUNDS(Head::kMaxMergeThreads)
    merge_lists_kernel(const __grid_constant__ Head head) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  begin_short_kernel();
  ListMerge::run(head, blockIdx.x);
#endif
}

template <class Kernel>
const void* address(Kernel* kernel) {
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace

HeadKernels head_kernels() {
  return {{address(&head_kernel<Goal::kScore>), address(&head_kernel<Goal::kDraw>),
           address(&head_kernel<Goal::kSelect>)},
          address(&score_ping_pong_kernel),
          address(&gather_tokens_kernel),
          address(&clear_bounds_kernel),
          address(&merge_partials_kernel),
          address(&merge_boxes_kernel),
          address(&merge_lists_kernel)};
}

}  // namespace fused_norm::cuda
