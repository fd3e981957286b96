#include "cuda/tile.cuh"
#include "gemm/plan/ping_pong.h"
#include "gemm/sm90/kernels.h"
#include "gemm/sm90/sm90a.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gemm/epilogue/linear_activation.cuh"
#include "gemm/epilogue/linear_heads.cuh"
#include "gemm/epilogue/linear_ping_pong.cuh"
#include "gemm/epilogue/linear_skip_norm.cuh"
#endif

namespace fused_norm::cuda {
namespace {

enum class Ending : uint8_t { kActivation, kHeads, kSkip, kSkipNorm, kPingPong };

template <int kTile, class T, Ending kEnding>
__global__ void FN_BOUNDS(3 * kGroupThreads)
    linear_kernel(const __grid_constant__ LinearArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (kEnding == Ending::kActivation) run_gemm<LinearActivation<kTile, T>>(arguments);
  if constexpr (kEnding == Ending::kHeads) run_gemm<LinearHeads<kTile, T>>(arguments);
  if constexpr (kEnding == Ending::kSkip) run_gemm<LinearSkip<kTile, T>>(arguments);
  if constexpr (kEnding == Ending::kSkipNorm) run_gemm<LinearSkipNorm<kTile, T>>(arguments);
  if constexpr (kEnding == Ending::kPingPong) run_gemm<LinearPingPong<T>>(arguments);
#endif
}

template <int kTile, class T>
const void* address(const LinearArguments& arguments) {
  auto* kernel = &linear_kernel<kTile, T, Ending::kActivation>;
  if (arguments.heads.size > 0) kernel = &linear_kernel<kTile, T, Ending::kHeads>;
  if (arguments.gemm.skip.data != nullptr) kernel = &linear_kernel<kTile, T, Ending::kSkip>;
  if (arguments.norm.result.data != nullptr) kernel = &linear_kernel<kTile, T, Ending::kSkipNorm>;
  if (is_ping_pong(arguments.plan)) kernel = &linear_kernel<kShortSide, T, Ending::kPingPong>;
  return reinterpret_cast<const void*>(kernel);
}

template <class T>
const void* address(const LinearArguments& arguments) {
  return arguments.plan.tile == 128 ? address<128, T>(arguments) : address<256, T>(arguments);
}

}  // namespace

const void* linear_kernel_for(const LinearArguments& arguments) {
  return arguments.gemm.dtype == DType::kBFloat16 ? address<__nv_bfloat16>(arguments)
                                                  : address<__half>(arguments);
}

}  // namespace fused_norm::cuda
