#include "attention/cuda/launch.h"

#include <algorithm>
#include <bit>

#include "gemm/decode/launch.h"

namespace fused_norm::cuda {

// The choice fixes the order of every sum, so it must not depend on the batch.
void launch_attention(Attention attention, const Stream& stream, const GemmRequest& request) {
  constexpr int kKeysPerBlock = 256;
  attention.warps = attention.width() == kMaxHeadSize ? 4 : kDecodeWarps;
  const unsigned wanted = request.m_blocks.value_or(ceil_div(attention.length, kKeysPerBlock));
  attention.cluster = std::min(
      {static_cast<int>(std::bit_floor(wanted)), kMaxGemmCluster, stream.facts().max_cluster});
  const dim3 grid(attention.cluster * attention.batch, attention.groups,
                  attention.tokens * ceil_div(attention.group_size, kHeadsPerBlock));
  launch_with_most_shared(
      attention_kernel_for(attention),
      {grid, dim3(attention.warps * kWarpSize), dim3(attention.cluster), attention.shared_bytes()},
      &attention, stream);
}

}  // namespace fused_norm::cuda
