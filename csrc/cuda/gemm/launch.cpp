#include "cuda/gemm/launch.h"

#include <algorithm>
#include <array>
#include <map>
#include <stdexcept>
#include <string>
#include <tuple>

#include "cuda/gemm/kernels.h"
#include "cuda/launch.h"

namespace fused_norm::cuda {
namespace {

// Through the runtime, so that the extension loads on a machine without a driver.
auto* tensor_map_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault, nullptr));
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// The result is described like an `a` whose k is n.
CUtensorMap tensor_map(const Gemm& gemm, int slot) {
  const Rows& batch = gemm.batch;
  const auto other = static_cast<cuuint64_t>(slot == Gemm::kB ? gemm.n : gemm.m);
  const auto k = static_cast<cuuint64_t>(slot == Gemm::kResult ? gemm.n : gemm.k);
  const bool k_major = gemm.k_major(slot);
  std::array<cuuint64_t, 5> sizes{k_major ? k : other, k_major ? other : k, batch.extent[0].size,
                                  batch.extent[1].size,
                                  batch.count / batch.extent[0].size / batch.extent[1].size};
  std::array<cuuint64_t, 4> steps{
      static_cast<cuuint64_t>(k_major ? gemm.row_step[slot] : batch.column_step[slot])};
  for (int d = 0; d < kMaxRank; ++d) {
    const uint32_t step = batch.operand[slot].step[d];
    if (step == 0) sizes.at(2 + d) = 1;
    steps.at(1 + d) = step == 0 ? 16 : step;
  }
  const std::array<cuuint32_t, 5> box{
      kBox, static_cast<cuuint32_t>(slot == Gemm::kResult ? kWarpRows : kBox), 1, 1, 1};
  constexpr std::array<cuuint32_t, 5> kEveryElement{1, 1, 1, 1, 1};

  static auto* const encode = tensor_map_encoder();
  CUtensorMap map{};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), batch.operand[slot].data,
             sizes.data(), steps.data(), box.data(), kEveryElement.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("fused_norm: cuTensorMapEncodeTiled failed with error " +
                             std::to_string(status));
  }
  return map;
}

// How many blocks of this shape the current device runs at once. It depends on how the device's
// multiprocessors are grouped, which only the runtime knows; asking takes microseconds.
uint32_t resident_blocks(const void* kernel, const LaunchShape& shape) {
  int device = 0;
  check(cudaGetDevice(&device));
  thread_local std::map<std::tuple<int, const void*, uint32_t, uint32_t, int>, int> known;
  int& clusters = known[{device, kernel, shape.block.x, shape.cluster.x, shape.shared_bytes}];
  if (clusters == 0) {
    cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {shape.cluster.x, 1, 1};
    const cudaLaunchConfig_t config{
        shape.cluster, shape.block, static_cast<size_t>(shape.shared_bytes), nullptr, &cluster, 1};
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config));
  }
  return std::max(clusters, 1) * shape.cluster.x;
}

}  // namespace

void launch_gemm(const Gemm& gemm, const GemmPlan& plan, const DeviceFacts& device,
                 cudaStream_t stream) {
  const void* kernel = gemm_kernel_for(plan, gemm.has(Gemm::kBias) || gemm.has(Gemm::kMask));
  // This also gives a new thread the context that the driver call below needs.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes));
  GemmArguments arguments{{tensor_map(gemm, Gemm::kA), tensor_map(gemm, Gemm::kB)}, plan, gemm};
  if (gemm.has_aligned_result()) arguments.maps[Gemm::kResult] = tensor_map(gemm, Gemm::kResult);
  LaunchShape shape{dim3(gemm.batch.count * plan.row_blocks(gemm.m) * plan.n_blocks * plan.slices),
                    dim3(plan.groups * kGroupThreads + kWarpSize), dim3(plan.cluster()),
                    plan.shared_bytes(gemm.k)};
  if (plan.kind == GemmKind::kOnce)
    shape.grid.x = std::min(shape.grid.x, resident_blocks(kernel, shape));
  void* argument = &arguments;
  launch(kernel, shape, &argument, device, stream);
}

void launch_revision(const Revision& revision, DType dtype, const DeviceFacts& device,
                     cudaStream_t stream) {
  constexpr int kWarps = 4;
  void* argument = const_cast<Revision*>(&revision);
  launch(revision_kernel(dtype),
         {dim3(ceil_div(revision.rows * revision.warps_per_row, kWarps)), dim3(kWarpSize, kWarps)},
         &argument, device, stream);
}

void launch_merge(const LogProbMerge& merge, const DeviceFacts& device, cudaStream_t stream) {
  constexpr int kTokensPerBlock = 4;
  void* argument = const_cast<LogProbMerge*>(&merge);
  launch(merge_kernel(),
         {dim3(ceil_div(merge.tokens, kTokensPerBlock)), dim3(kWarpSize, kTokensPerBlock)},
         &argument, device, stream);
}

}  // namespace fused_norm::cuda
