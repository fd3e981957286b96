#include "cuda/stream.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "gemm/sm90/kernels.h"
#include "rows/cuda/kernels.h"
#include "rows/ops/norm.h"

namespace fused_norm::cuda {
namespace {

constexpr int kHopper = 90;

std::mutex facts_mutex;
std::map<unsigned long long, DeviceFacts> facts_by_context;

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

int attribute(cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, current_device()));
  return value;
}

cudaFuncAttributes attributes_of(const void* kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes;
}

}  // namespace

Stream::Stream(cudaStream_t handle) : handle_(handle) {
  const auto find_context = [this] { return FN_DRIVER(cuStreamGetCtx)(handle_, &context_); };
  if (find_context() != CUDA_SUCCESS) {
    // A new thread has no context until the runtime gives it one.
    check(cudaSetDevice(current_device()));
    check(find_context());
  }
  check(FN_DRIVER(cuCtxGetId)(context_, &context_id_));
  const std::scoped_lock lock(facts_mutex);
  auto known = facts_by_context.find(context_id_);
  if (known == facts_by_context.end()) known = facts_by_context.emplace(context_id_, query()).first;
  facts_ = known->second;
}

DeviceFacts Stream::query() const {
  const Current current(*this);
  DeviceFacts facts;
  facts.multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  facts.bfloat16_gemm = attribute(cudaDevAttrComputeCapabilityMajor) >= 8;
  // Memory transfers on both edges of its clock.
  facts.bytes_per_clock = 2.0 * attribute(cudaDevAttrMemoryClockRate) *
                          attribute(cudaDevAttrGlobalMemoryBusWidth) / 8 /
                          attribute(cudaDevAttrClockRate) / facts.multiprocessors;
  // A platform that cannot divide its cards does not answer this.
  CUdevResource share{};
  if (FN_DRIVER(cuCtxGetDevResource)(context_, &share, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS)
    facts.multiprocessors =
        std::min<int>(facts.multiprocessors, static_cast<int>(share.sm.smCount));

  // No cluster needs more of a multiprocessor than a full block of this kernel.
  RowPlan largest;
  largest.access = Access::kMixed;
  largest.vectors = kUsualVectors;
  largest.cluster = 2;
  const void* kernel = mixed_kernel<Norm>(largest, {});
  // The code decides, not the card: a Hopper can be running PTX that was compiled for an Ampere.
  facts.hopper = attributes_of(kernel).ptxVersion >= kHopper;
  if (!facts.hopper) return facts;
  facts.wgmma =
      attributes_of(softmax_kernel_for({GemmKind::kRecompute}, Extras::kNone)).maxThreadsPerBlock >
      kWarpSize;

  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  const cudaLaunchConfig_t config{dim3(kMaxBlocksPerRow), dim3(kMaxThreadsPerBlock), 0, handle_};
  int cluster = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&cluster, kernel, &config));
  cluster = std::clamp(cluster, 1, std::min(kMaxBlocksPerRow, facts.multiprocessors));
  facts.max_cluster = static_cast<int>(std::bit_floor(static_cast<unsigned>(cluster)));
  return facts;
}

void Stream::set_max_cluster(int blocks) const {
  const std::scoped_lock lock(facts_mutex);
  facts_by_context.at(context_id_).max_cluster = blocks;
}

void Stream::check_cluster(cudaError_t status, unsigned blocks) const {
  if (status != cudaErrorInvalidClusterSize || blocks == 1) return check(status);
  cudaGetLastError();
  set_max_cluster(static_cast<int>(std::bit_floor(blocks - 1)));
  throw ClusterRefused();
}

Stream::Current::Current(const Stream& stream) {
  check(FN_DRIVER(cuCtxPushCurrent)(stream.context_));
}

Stream::Current::~Current() {
  CUcontext popped = nullptr;
  FN_DRIVER(cuCtxPopCurrent)(&popped);
}

}  // namespace fused_norm::cuda
