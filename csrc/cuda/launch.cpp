#include "cuda/launch.h"

#include <array>

#include "core/arithmetic.h"
#include "rows/cuda/transpose.h"

namespace fused_norm::cuda {

void launch(const void* kernel, const LaunchShape& shape, void** arguments, const Stream& stream) {
  constexpr unsigned kMaxPortableCluster = 8;
  const unsigned cluster = shape.cluster.x * shape.cluster.y;
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{
      shape.grid,      shape.block,       static_cast<size_t>(shape.shared_bytes),
      stream.handle(), attributes.data(), 0};
  if (stream.facts().hopper) {
    cudaLaunchAttribute& attribute = attributes.at(config.numAttrs++);
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster > 1) {
    cudaLaunchAttribute& attribute = attributes.at(config.numAttrs++);
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {shape.cluster.x, shape.cluster.y, 1};
    if (cluster > kMaxPortableCluster)
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  }
  stream.check_cluster(cudaLaunchKernelExC(&config, kernel, arguments), cluster);
}

void launch_rows(const void* kernel, const RowPlan& plan, const void* op, uint32_t rows,
                 const Stream& stream) {
  Tuning tuning{plan.prefetch_rows, plan.staging};
  std::array<void*, 2> arguments{&tuning, const_cast<void*>(op)};
  const dim3 block = plan.across ? dim3(plan.rows_per_block, plan.threads)
                                 : dim3(plan.threads, plan.rows_per_block);
  const LaunchShape shape{dim3(ceil_div(rows, plan.rows_per_block), plan.cluster), block,
                          dim3(1, plan.cluster), plan.shared_bytes};
  launch(kernel, shape, arguments.data(), stream);
}

void launch_transpose(const Rows& rows, int source, int target, const Stream& stream) {
  const int size = size_of(rows.dtype(source));
  Transposition job{source, target, Extent::of(ceil_div(rows.count, Transposition::kRows)), rows};
  const int64_t blocks =
      job.row_tiles.size * ceil_div(rows.width * size, int64_t{Transposition::kWords} * 4);
  void* argument = &job;
  launch(transpose_kernel_for(size), {dim3(blocks), dim3(Transposition::kThreads)}, &argument,
         stream);
}

}  // namespace fused_norm::cuda
