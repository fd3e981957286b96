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
template <GemmKind kKind, int kTile, bool kOperands>
__global__ void FN_BOUNDS((kTile == 256 ? 2 : 4) * kGroupThreads + kWarpSize)
    softmax_kernel(const __grid_constant__ SoftmaxArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (kKind == GemmKind::kSinglePass) run_gemm<SinglePass<kTile, kOperands>>(arguments);
  if constexpr (kKind == GemmKind::kRecompute) run_gemm<Recompute<kTile, kOperands>>(arguments);
  if constexpr (kKind == GemmKind::kRescale) run_gemm<Rescale<kTile, kOperands>>(arguments);
#endif
}

template <class T>
__global__ void rescale_kernel(const __grid_constant__ RescalePass pass) {
  pass.log ? Rescaler<T, true>::run(pass) : Rescaler<T, false>::run(pass);
}

template <GemmKind kKind, int kTile>
const void* address(bool operands) {
  return reinterpret_cast<const void*>(operands ? &softmax_kernel<kKind, kTile, true>
                                                : &softmax_kernel<kKind, kTile, false>);
}

}  // namespace

const void* softmax_kernel_for(const GemmPlan& plan, bool operands) {
  if (plan.kind == GemmKind::kRescale) return address<GemmKind::kRescale, kSliceTile>(operands);
  if (plan.kind == GemmKind::kRecompute) return address<GemmKind::kRecompute, 128>(operands);
  if (plan.tile == 64) return address<GemmKind::kSinglePass, 64>(operands);
  return plan.tile == 128 ? address<GemmKind::kSinglePass, 128>(operands)
                          : address<GemmKind::kSinglePass, 256>(operands);
}

const void* rescale_pass_kernel(DType dtype) {
  return reinterpret_cast<const void*>(dtype == DType::kBFloat16 ? &rescale_kernel<__nv_bfloat16>
                                                                 : &rescale_kernel<__half>);
}

}  // namespace fused_norm::cuda
