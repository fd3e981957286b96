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
    check(cudaFuncGetAttributes(&attributes, decode_kernel_for({})));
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

void launch_decode_norm(Decode decode, AlignedRows result, const Stream& stream) {
  decode.gemm.layer[0].result = result;
  decode.plan.team = NormTeam::of(1, decode.gemm.k);
  launch_with_most_shared(decode_norm_kernel_for(decode),
                          {dim3(decode.gemm.m), dim3(decode.plan.team.warps * kWarpSize)}, &decode,
                          stream);
}

void launch_decode(const Decode& decode, const Stream& stream) {
  launch_with_most_shared(
      decode_kernel_for(decode),
      {dim3(decode.plan.column_blocks, ceil_div(decode.gemm.m, decode.plan.rows)),
       dim3(decode.plan.threads()),
       {},
       decode.plan.shared_bytes},
      &decode, stream);
}

}  // namespace fused_norm::cuda
