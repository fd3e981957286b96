#include "gemm/epilogue/rescale_pass.cuh"
#include "gemm/sm90/kernels.h"
#include "gemm/sm90/sm90a.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gemm/epilogue/recompute.cuh"
#include "gemm/epilogue/rescale.cuh"
#include "gemm/epilogue/single_pass.cuh"
#endif

namespace fused_norm::cuda {
namespace {

// Two blocks of two groups to a multiprocessor, or one of four; tiles of 256 allow half of that.
template <GemmKind kKind, int kTile, Extras kExtras>
__global__ void FN_BOUNDS((kTile == 256 ? 2 : 4) * kGroupThreads + kWarpSize)
    softmax_kernel(const __grid_constant__ SoftmaxArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (kKind == GemmKind::kSinglePass) run_gemm<SinglePass<kTile, kExtras>>(arguments);
  if constexpr (kKind == GemmKind::kRecompute) run_gemm<Recompute<kTile, kExtras>>(arguments);
  if constexpr (kKind == GemmKind::kRescale) run_gemm<Rescale<kTile, kExtras>>(arguments);
#endif
}

template <class T>
__global__ void rescale_kernel(const __grid_constant__ RescalePass pass) {
  pass.log ? Rescaler<T, true>::run(pass) : Rescaler<T, false>::run(pass);
}

template <GemmKind kKind, int kTile>
const void* address(Extras extras) {
  // Only the widest tiles lack the registers for a cap that they do not use.
  constexpr Extras kSome = kTile == 256 ? Extras::kBiasAndMask : Extras::kCap;
  if (extras == Extras::kNone)
    return reinterpret_cast<const void*>(&softmax_kernel<kKind, kTile, Extras::kNone>);
  return reinterpret_cast<const void*>(extras == Extras::kCap
                                           ? &softmax_kernel<kKind, kTile, Extras::kCap>
                                           : &softmax_kernel<kKind, kTile, kSome>);
}

}  // namespace

const void* softmax_kernel_for(const GemmPlan& plan, Extras extras) {
  if (plan.kind == GemmKind::kRescale) return address<GemmKind::kRescale, kSliceTile>(extras);
  if (plan.kind == GemmKind::kRecompute) return address<GemmKind::kRecompute, 128>(extras);
  if (plan.tile == 64) return address<GemmKind::kSinglePass, 64>(extras);
  return plan.tile == 128 ? address<GemmKind::kSinglePass, 128>(extras)
                          : address<GemmKind::kSinglePass, 256>(extras);
}

const void* rescale_pass_kernel(DType dtype) {
  return reinterpret_cast<const void*>(dtype == DType::kBFloat16 ? &rescale_kernel<__nv_bfloat16>
                                                                 : &rescale_kernel<__half>);
}

}  // namespace fused_norm::cuda
