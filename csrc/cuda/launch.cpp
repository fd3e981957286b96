#include "cuda/launch.h"

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/arithmetic.h"
#include "core/norm.h"
#include "cuda/gemm/kernels.h"

namespace fused_norm::cuda {
namespace {

constexpr int kMaxPortableCluster = 8;
constexpr int kHopper = 90;

void allow_large_clusters(const void* kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
}

DeviceFacts query(int index) {
  DeviceFacts facts;
  const auto attribute = [index](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index));
    return value;
  };
  facts.multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  facts.bfloat16_products = attribute(cudaDevAttrComputeCapabilityMajor) >= 8;
  // Memory transfers on both edges of its clock.
  facts.bytes_per_clock = 2.0 * attribute(cudaDevAttrMemoryClockRate) *
                          attribute(cudaDevAttrGlobalMemoryBusWidth) / 8 /
                          attribute(cudaDevAttrClockRate) / facts.multiprocessors;

  // No cluster needs more of a multiprocessor than a full block of this kernel.
  RowPlan largest;
  largest.access = Access::kMixed;
  largest.vectors = kUsualVectors;
  largest.cluster = 2;
  const void* kernel = mixed_kernel<Norm>(largest, {});
  // The code decides, not the card: a Hopper can be running PTX that was compiled for an Ampere.
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  facts.hopper = attributes.ptxVersion >= kHopper;
  if (!facts.hopper) return facts;

  check(cudaFuncGetAttributes(&attributes, gemm_kernel_for({GemmKind::kTwice}, false)));
  facts.warpgroup_products = attributes.maxThreadsPerBlock > kWarpSize;

  allow_large_clusters(kernel);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(kMaxBlocksPerRow);
  config.blockDim = dim3(kMaxThreadsPerBlock);
  int cluster = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&cluster, kernel, &config));
  facts.max_cluster = static_cast<int>(
      std::bit_floor(static_cast<unsigned>(std::clamp(cluster, 1, kMaxBlocksPerRow))));
  return facts;
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next PyTorch operator would report it again
  std::string message = std::string("fused_norm: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Install again on this machine, or with this card in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

const DeviceFacts& device_facts(int index) {
  struct Entry {
    std::once_flag once;
    DeviceFacts facts;
  };
  static std::vector<Entry> entries = [] {
    int count = 0;
    check(cudaGetDeviceCount(&count));
    return std::vector<Entry>(count);
  }();
  Entry& entry = entries.at(index);
  std::call_once(entry.once, [&] { entry.facts = query(index); });
  return entry.facts;
}

void launch(const void* kernel, const LaunchShape& shape, void** arguments,
            const DeviceFacts& device, cudaStream_t stream) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{shape.grid, shape.block,       static_cast<size_t>(shape.shared_bytes),
                            stream,     attributes.data(), 0};
  if (device.hopper) {
    cudaLaunchAttribute& attribute = attributes.at(config.numAttrs++);
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (const unsigned cluster = shape.cluster.x * shape.cluster.y; cluster > 1) {
    cudaLaunchAttribute& attribute = attributes.at(config.numAttrs++);
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {shape.cluster.x, shape.cluster.y, 1};
    if (cluster > kMaxPortableCluster) allow_large_clusters(kernel);
  }
  check(cudaLaunchKernelExC(&config, kernel, arguments));
}

void launch_rows(const void* kernel, const RowPlan& plan, const void* op, uint32_t rows,
                 const DeviceFacts& device, cudaStream_t stream) {
  Tuning tuning{plan.prefetch_rows, plan.staging};
  std::array<void*, 2> arguments{&tuning, const_cast<void*>(op)};
  const dim3 block = plan.across ? dim3(plan.rows_per_block, plan.threads)
                                 : dim3(plan.threads, plan.rows_per_block);
  const LaunchShape shape{dim3(ceil_div(rows, plan.rows_per_block), plan.cluster), block,
                          dim3(1, plan.cluster), plan.shared_bytes};
  launch(kernel, shape, arguments.data(), device, stream);
}

}  // namespace fused_norm::cuda
