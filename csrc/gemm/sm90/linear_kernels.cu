#include "cuda/tile.cuh"
#include "gemm/sm90/kernels.h"
#include "gemm/sm90/sm90a.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gemm/epilogue/linear_activation.cuh"
#include "gemm/epilogue/linear_skip.cuh"
#endif

namespace fused_norm::cuda {
namespace {

template <int kTile, class T, bool kSkip>
__global__ void FN_BOUNDS(3 * kGroupThreads)
    linear_kernel(const __grid_constant__ LinearArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_gemm<std::conditional_t<kSkip, LinearSkip<kTile, T>, LinearActivation<kTile, T>>>(arguments);
#endif
}

template <int kTile, class T>
const void* address(bool skip) {
  return reinterpret_cast<const void*>(skip ? &linear_kernel<kTile, T, true>
                                            : &linear_kernel<kTile, T, false>);
}

}  // namespace

const void* linear_kernel_for(const GemmPlan& plan, const Linear& linear) {
  const bool skip = linear.skip.data != nullptr;
  if (linear.dtype == DType::kBFloat16)
    return plan.tile == 128 ? address<128, __nv_bfloat16>(skip) : address<256, __nv_bfloat16>(skip);
  return plan.tile == 128 ? address<128, __half>(skip) : address<256, __half>(skip);
}

}  // namespace fused_norm::cuda
