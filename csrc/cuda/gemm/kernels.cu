#include "cuda/gemm/kernels.h"
#include "cuda/gemm/partials.cuh"
#include "cuda/gemm/revision.cuh"
#include "cuda/ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/gemm/draft.cuh"
#include "cuda/gemm/once.cuh"
#include "cuda/gemm/slices.cuh"
#include "cuda/gemm/sweep.cuh"
#include "cuda/gemm/twice.cuh"
#define FN_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
#else
#define FN_BOUNDS(threads, blocks) __launch_bounds__(1)
#endif

namespace fused_norm::cuda {
namespace {

// Two blocks of two groups to a multiprocessor, or one of four; tiles of 256 allow half of that.
template <GemmKind kKind, int kTile, bool kOperands>
__global__ void FN_BOUNDS((kTile == 256 ? 2 : 4) * kGroupThreads + kWarpSize, 1)
    gemm_kernel(const __grid_constant__ GemmArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte shared[];
  if constexpr (kKind == GemmKind::kOnce) Once<kTile, kOperands>::run(arguments, shared);
  if constexpr (kKind == GemmKind::kTwice) Twice<kTile, kOperands>::run(arguments, shared);
  if constexpr (kKind == GemmKind::kSweep) run_slice<Sweep, kTile, kOperands>(arguments, shared);
  if constexpr (kKind == GemmKind::kDraft) run_slice<Draft, kTile, kOperands>(arguments, shared);
#endif
}

__global__ void merge_partials_kernel(const __grid_constant__ LogProbMerge merge) {
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  ptx::wait_for_previous_kernel();
  if (token >= merge.tokens) return;
  Partial all = merge.gather(token, threadIdx.x, kWarpSize);
  merge_partials<kWarpSize>(all);
  if (threadIdx.x == 0) merge.finish(token, all);
}

template <class T>
__global__ void revise_kernel(const __grid_constant__ Revision revision) {
  revision.log ? Reviser<T, true>::run(revision) : Reviser<T, false>::run(revision);
}

template <GemmKind kKind, int kTile>
const void* address(bool operands) {
  return reinterpret_cast<const void*>(operands ? &gemm_kernel<kKind, kTile, true>
                                                : &gemm_kernel<kKind, kTile, false>);
}

}  // namespace

const void* gemm_kernel_for(const GemmPlan& plan, bool operands) {
  if (plan.kind == GemmKind::kSweep) return address<GemmKind::kSweep, kSweepTile>(operands);
  if (plan.kind == GemmKind::kDraft) return address<GemmKind::kDraft, kSweepTile>(operands);
  if (plan.kind == GemmKind::kTwice) return address<GemmKind::kTwice, 128>(operands);
  if (plan.tile == 64) return address<GemmKind::kOnce, 64>(operands);
  return plan.tile == 128 ? address<GemmKind::kOnce, 128>(operands)
                          : address<GemmKind::kOnce, 256>(operands);
}

const void* revision_kernel(DType dtype) {
  return reinterpret_cast<const void*>(dtype == DType::kBFloat16 ? &revise_kernel<__nv_bfloat16>
                                                                 : &revise_kernel<__half>);
}

const void* merge_kernel() {
  return reinterpret_cast<const void*>(&merge_partials_kernel);
}

}  // namespace fused_norm::cuda
