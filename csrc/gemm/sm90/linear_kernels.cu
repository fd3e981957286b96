#include "cuda/tile.cuh"
#include "gemm/sm90/kernels.h"
#include "gemm/sm90/sm90a.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gemm/epilogue/linear_activation.cuh"
#include "gemm/epilogue/linear_heads.cuh"
#include "gemm/epilogue/linear_skip_norm.cuh"
#include "gemm/epilogue/linear_whole_heads.cuh"
#endif

namespace fused_norm::cuda {
namespace {

enum class Ending : uint8_t { kActivation, kHeads, kSkip, kSkipNorm, kWholeHeads };

template <int kTile, class T, Ending kEnding>
__global__ void FN_BOUNDS(3 * kGroupThreads)
    linear_kernel(const __grid_constant__ LinearArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (kEnding == Ending::kActivation) run_gemm<LinearActivation<kTile, T>>(arguments);
  if constexpr (kEnding == Ending::kHeads) run_gemm<LinearHeads<kTile, T>>(arguments);
  if constexpr (kEnding == Ending::kWholeHeads) run_gemm<LinearWholeHeads<kTile, T>>(arguments);
  if constexpr (kEnding == Ending::kSkip) run_gemm<LinearSkip<kTile, T>>(arguments);
  if constexpr (kEnding == Ending::kSkipNorm) run_gemm<LinearSkipNorm<kTile, T>>(arguments);
#endif
}

template <int kTile, class T>
const void* address(const LinearArguments& arguments) {
  auto* kernel = &linear_kernel<kTile, T, Ending::kActivation>;
  if (arguments.heads.size > 0) kernel = &linear_kernel<kTile, T, Ending::kHeads>;
  if (arguments.heads.whole) kernel = &linear_kernel<kTile, T, Ending::kWholeHeads>;
  if (arguments.gemm.skip.data != nullptr) kernel = &linear_kernel<kTile, T, Ending::kSkip>;
  if (arguments.norm.result.data != nullptr) kernel = &linear_kernel<kTile, T, Ending::kSkipNorm>;
  return reinterpret_cast<const void*>(kernel);
}

template <class T>
const void* address(const LinearArguments& arguments) {
  return arguments.plan.tile == 128 ? address<128, T>(arguments) : address<256, T>(arguments);
}

__global__ void empty_slots(const SumNorm norm) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const size_t slot = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  ptx::store16(norm.slots + slot * SumNorm::kSlotBytes, {~0U, ~0U, ~0U, ~0U});
}

}  // namespace

const void* linear_kernel_for(const LinearArguments& arguments) {
  return arguments.gemm.dtype == DType::kBFloat16 ? address<__nv_bfloat16>(arguments)
                                                  : address<__half>(arguments);
}

const void* empty_slots_kernel() {
  return reinterpret_cast<const void*>(&empty_slots);
}

}  // namespace fused_norm::cuda
