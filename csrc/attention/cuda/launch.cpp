#include "attention/cuda/launch.h"

#include <algorithm>

#include "gemm/decode/launch.h"
#include "rows/plan/shaping.h"

namespace fused_norm::cuda {

namespace {

// More parts shorten a warp's work, but each adds to the merge. Their number fixes the order of
// every sum, so it must not depend on the batch.
constexpr int kLeastParts = 16;
constexpr int kKeysPerPart = 128;

void divide(Attention& a, const Stream& stream, const GemmRequest& request) {
  a.parts = a.warps = kDecodeWarps;
  while (a.shared_bytes() > decode_shared_limit(stream)) a.parts = a.warps /= 2;
  const int most_blocks = std::min(kMaxGemmCluster, stream.facts().max_cluster);
  const int wanted = request.slices.value_or(std::max(kLeastParts, a.length / kKeysPerPart));
  a.parts = std::min(power_of_two_below(std::max(wanted, 1)), a.warps * most_blocks);
  // A small batch is spread over the card.
  const int64_t spare = stream.facts().multiprocessors / (int64_t{a.batch} * a.groups * a.tokens);
  a.cluster = std::clamp(power_of_two_below(request.m_blocks.value_or(spare)),
                         ceil_div(a.parts, a.warps), std::min(a.parts, most_blocks));
  a.warps = a.parts / a.cluster;
  // Hints for a large one would hold up the kernel before.
  a.hinted_chunks = stream.facts().hopper && spare > 1 ? 4 : 0;
}

}  // namespace

void launch_attention(Attention attention, const Stream& stream, const GemmRequest& request) {
  divide(attention, stream, request);
  attention.inverse_head_size = 1.0F / static_cast<float>(attention.head_size);
  const dim3 grid(attention.cluster * attention.batch, attention.groups,
                  attention.tokens * ceil_div(attention.group_size, kHeadsPerBlock));
  launch_with_most_shared(
      attention_kernel_for(attention),
      {grid, dim3(kDecodeThreads), dim3(attention.cluster), attention.shared_bytes()}, &attention,
      stream);
}

}  // namespace fused_norm::cuda
