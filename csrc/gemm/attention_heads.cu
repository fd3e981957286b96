// QK-norm and RoPE in one pass of their own, for heads that no epilogue has finished.
#include "gemm/head_lane.cuh"
#include "gemm/sm90/kernels.h"

namespace fused_norm::cuda {
namespace {

// A block is (lanes of a head, heads), and a grid (blocks, layers).
template <class T, bool kWide>
__global__ void heads_kernel(const __grid_constant__ AttentionHeads heads) {
  const AttentionHeads::Layer& layer = heads.layer[blockIdx.y];
  const Rows& rows = layer.rows;
  const uint32_t first = block_of_rows() * blockDim.y;
  const bool exists = first + threadIdx.y < rows.count;
  const Position position = rows.locate(first + threadIdx.y);
  const HeadLane<T, kWide> lane(heads, layer, threadIdx.x);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (first >= rows.count) return;

  uint4 vectors[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    vectors[i] = ptx::load16(
        rows.address(AttentionHeads::kInput, position, lane.vector(i) * kVectorBytes), exists);
  }
  lane.finish(vectors, lane.request_tables(position, exists), lane.request_weights());
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    ptx::store16(rows.address(AttentionHeads::kResult, position, lane.vector(i) * kVectorBytes),
                 vectors[i], exists);
  }
}

template <class T>
const void* address(bool wide) {
  return reinterpret_cast<const void*>(wide ? &heads_kernel<T, true> : &heads_kernel<T, false>);
}

}  // namespace

const void* attention_heads_kernel(const AttentionHeads& heads) {
  bool wide = false;
  for (const AttentionHeads::Layer& layer : heads.layer) {
    for (const Rows::Operand& operand : layer.rows.operand)
      wide |= operand.dtype == DType::kFloat32;
  }
  return heads.layer[0].rows.dtype(AttentionHeads::kInput) == DType::kBFloat16
             ? address<__nv_bfloat16>(wide)
             : address<__half>(wide);
}

}  // namespace fused_norm::cuda
