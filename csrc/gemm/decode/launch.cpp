#include "gemm/decode/launch.h"

#include <map>
#include <set>

namespace fused_norm::cuda {

int decode_shared_limit(const Stream& stream) {
  constexpr int kAmpere = 80;
  constexpr int kStaticBytes = 1024;
  thread_local std::map<uint64_t, int> known;
  const auto [entry, is_new] = known.try_emplace(stream.context_id());
  if (is_new) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, decode_kernel_for(DType::kBFloat16, 1)));
    int device = 0;
    int bytes = 0;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    entry->second = attributes.ptxVersion >= kAmpere ? bytes - kStaticBytes : 0;
  }
  return entry->second;
}

void launch_with_most_shared(const void* kernel, const LaunchShape& shape, const void* argument,
                             const Stream& stream) {
  thread_local std::set<std::pair<uint64_t, const void*>> prepared;
  if (prepared.emplace(stream.context_id(), kernel).second) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               decode_shared_limit(stream)));
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared));
  }
  void* pointer = const_cast<void*>(argument);
  launch(kernel, shape, &pointer, stream);
}

void launch_decode(const Decode& decode, const Stream& stream) {
  launch_with_most_shared(
      decode_kernel_for(decode.gemm.dtype, decode.gemm.m),
      {dim3(decode.plan.blocks), dim3(kDecodeThreads), {}, decode.plan.shared_bytes}, &decode,
      stream);
}

}  // namespace fused_norm::cuda
