#include "gemm/cuda/launch.h"

#include "core/arithmetic.h"
#include "cuda/launch.h"

namespace fused_norm::cuda {

void launch_direct(DirectGemm gemm, int batch, DType dtype, const DirectPlan& plan,
                   const Stream& stream) {
  const int rows = DirectTile::rows(size_of(dtype));
  const int columns = plan.tile.columns() * plan.tiles_per_block;
  const int sums_bytes = plan.splits * rows * columns * int{sizeof(float)};
  const LaunchShape shape{.grid = dim3(ceil_div(gemm.n, columns), ceil_div(gemm.m, rows), batch),
                          .block = dim3(kWarpSize, plan.splits, plan.tiles_per_block),
                          .shared_bytes = plan.splits > 1 ? sums_bytes : 0};
  void* argument = &gemm;
  launch(direct_kernel_for(dtype, plan.tile), shape, &argument, stream);
}

}  // namespace fused_norm::cuda
