#include "gemm/sm90/launch.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "cuda/launch.h"
#include "gemm/plan/ping_pong.h"
#include "gemm/sm90/head_kernels.h"

namespace fused_norm::cuda {
namespace {

// Of a matrix whose first dimension is contiguous, and of the batch's three dimensions.
struct Layout {
  void* data;
  std::array<cuuint64_t, 5> sizes;
  std::array<cuuint64_t, 4> steps;  // in bytes, from the second dimension on; 0 for a broadcast
};

// Operands move in whole boxes, and results in a warp's rows of one.
CUtensorMap tensor_map(Layout layout, bool result) {
  for (size_t d = 0; d < layout.steps.size(); ++d) {
    if (layout.steps.at(d) != 0) continue;
    layout.sizes.at(d + 1) = 1;
    layout.steps.at(d) = kVectorBytes;
  }
  const std::array<cuuint32_t, 5> box{kBox, static_cast<cuuint32_t>(result ? kWarpRows : kBox), 1,
                                      1, 1};
  constexpr std::array<cuuint32_t, 5> kEveryElement{1, 1, 1, 1, 1};
  CUtensorMap map{};
  check(FN_DRIVER(cuTensorMapEncodeTiled)(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, box.size(), layout.data, layout.sizes.data(),
      layout.steps.data(), box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

// The result is described like an `a` whose k is n.
CUtensorMap tensor_map(const Gemm& gemm, int slot) {
  const Rows& batch = gemm.batch;
  const auto other = static_cast<cuuint64_t>(slot == Gemm::kB ? gemm.n : gemm.m);
  const auto k = static_cast<cuuint64_t>(slot == Gemm::kResult ? gemm.n : gemm.k);
  const bool k_major = gemm.k_major(slot);
  const auto step =
      static_cast<cuuint64_t>(k_major ? gemm.row_step[slot] : batch.column_step[slot]);
  const auto [x, y, z] = batch.operand[slot].step;
  return tensor_map(
      {batch.operand[slot].data,
       {k_major ? k : other, k_major ? other : k, batch.extent[0].size, batch.extent[1].size,
        batch.count / batch.extent[0].size / batch.extent[1].size},
       {step, x, y, z}},
      slot == Gemm::kResult);
}

CUtensorMap tensor_map(const AlignedRows& rows, cuuint64_t count, cuuint64_t width,
                       bool result = false) {
  return tensor_map({rows.data, {width, count}, {static_cast<cuuint64_t>(rows.step)}}, result);
}

// How many blocks of this shape the stream runs at once. It depends on how the card's
// multiprocessors are grouped, which only the runtime knows; asking takes microseconds.
uint32_t resident_blocks(const void* kernel, const LaunchShape& shape, const Stream& stream) {
  thread_local std::map<std::tuple<uint64_t, const void*, uint32_t, uint32_t, int>, int> known;
  int& clusters =
      known[{stream.context_id(), kernel, shape.block.x, shape.cluster.x, shape.shared_bytes}];
  if (clusters == 0) {
    const Stream::Current current(stream);
    cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {shape.cluster.x, 1, 1};
    const cudaLaunchConfig_t config{
        shape.cluster,   shape.block, static_cast<size_t>(shape.shared_bytes),
        stream.handle(), &cluster,    1};
    stream.check_cluster(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config),
                         shape.cluster.x);
  }
  return std::max(clusters, 1) * shape.cluster.x;
}

struct Grid {
  uint32_t together = 1;    // consecutive tasks that wait for each other
  bool fills_card = false;  // where only the device knows the tasks
};

template <class Arguments>
void launch_tasks(const void* kernel, Arguments& arguments, const Stream& stream, Grid grid = {}) {
  const GemmPlan& plan = arguments.plan;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes));
  const bool lends_registers = plan.kind == GemmKind::kLinear || plan.kind == GemmKind::kReduce;
  const int consumers = is_ping_pong(plan) ? 2 : plan.groups;
  LaunchShape shape{dim3(arguments.scheduler.tasks()),
                    dim3(consumers * kGroupThreads + (lends_registers ? kGroupThreads : kWarpSize)),
                    dim3(plan.cluster()), plan.shared_bytes(arguments.gemm.k)};
  if (lends_registers || plan.kind == GemmKind::kSinglePass) {
    const uint32_t resident =
        resident_blocks(kernel, shape, stream) / grid.together * grid.together;
    shape.grid.x = grid.fills_card ? resident : std::min(shape.grid.x, resident);
  }
  void* argument = &arguments;
  launch(kernel, shape, &argument, stream);
}

template <class Argument>
void launch_short(const void* kernel, int64_t blocks, dim3 block, const Argument& argument,
                  const Stream& stream) {
  void* pointer = const_cast<Argument*>(&argument);
  launch(kernel, {dim3(blocks), block}, &pointer, stream);
}

constexpr int kMergedPerBlock = 4;  // tokens, with a warp each

}  // namespace

void launch_gemm(const Gemm& gemm, const GemmPlan& plan, const Stream& stream) {
  SoftmaxArguments arguments{{tensor_map(gemm, Gemm::kA), tensor_map(gemm, Gemm::kB)},
                             plan,
                             TileScheduler(plan, gemm.batch.count, gemm.m, gemm.n),
                             gemm};
  if (gemm.has_aligned_result()) arguments.maps[Gemm::kResult] = tensor_map(gemm, Gemm::kResult);
  launch_tasks(softmax_kernel_for(plan, gemm.extras()), arguments, stream);
}

void launch_linear(const Linear& linear, const SumNorm& norm, const AttentionHeads& heads,
                   const GemmPlan& plan, const Stream& stream) {
  LinearArguments arguments{.input = tensor_map(linear.input, linear.m, linear.k),
                            .plan = plan,
                            .scheduler = TileScheduler(plan, 1, linear.m, linear.columns()),
                            .gemm = linear,
                            .norm = norm,
                            .heads = heads};
  if (linear.skip.data != nullptr)
    arguments.skip = tensor_map(linear.skip, linear.m, linear.layer[0].n);
  for (int i = 0; i < linear.layers; ++i) {
    const Linear::Layer& layer = linear.layer[i];
    arguments.weights[i] = linear.weights_along_n ? tensor_map(layer.weight, linear.k, layer.n)
                                                  : tensor_map(layer.weight, layer.n, linear.k);
    if (layer.result.data != nullptr)
      arguments.results[i] = tensor_map(layer.result, linear.m, layer.n, true);
  }
  Grid grid;
  if (norm.result.data != nullptr) {
    arguments.results[1] = tensor_map(norm.result, linear.m, linear.layer[0].n, true);
    grid.together = plan.band * plan.slices;
  }
  launch_tasks(linear_kernel_for(arguments), arguments, stream, grid);
}

void launch_attention_heads(const AttentionHeads& heads, int layers, const Stream& stream) {
  const uint32_t lanes = heads.size / AttentionHeads::kLaneColumns;
  const uint32_t per_block = kGroupThreads / lanes;
  uint32_t most = 0;
  for (int i = 0; i < layers; ++i) most = std::max(most, heads.layer[i].rows.count);
  void* argument = const_cast<AttentionHeads*>(&heads);
  launch(attention_heads_kernel(heads),
         {dim3(ceil_div(most, per_block), layers), dim3(lanes, per_block)}, &argument, stream);
}

void launch_rescale_pass(const RescalePass& pass, DType dtype, const Stream& stream) {
  constexpr int kWarps = 4;
  void* argument = const_cast<RescalePass*>(&pass);
  launch(rescale_pass_kernel(dtype),
         {dim3(ceil_div(pass.rows * pass.warps_per_row, kWarps)), dim3(kWarpSize, kWarps)},
         &argument, stream);
}

void launch_gather(const TokenGather& gather, const Stream& stream) {
  launch_short(head_kernels().gather_tokens, ceil_div(gather.tokens, TokenGather::kTokensPerBlock),
               TokenGather::kTokensPerBlock * kWarpSize, gather, stream);
}

void launch_clear_bounds(const Head& head, const Stream& stream) {
  constexpr int kThreads = 256;
  launch_short(head_kernels().clear_bounds, ceil_div(head.tokens * Head::kMaxK, kThreads), kThreads,
               head, stream);
}

void launch_head(const Gemm& gemm, const Head& head, const GemmPlan& plan, const Stream& stream) {
  HeadArguments arguments{{{tensor_map(gemm, Gemm::kA), tensor_map(gemm, Gemm::kB)},
                           plan,
                           TileScheduler(plan, 1, gemm.m, gemm.n),
                           gemm},
                          {},
                          head};
  if (head.live != nullptr)
    arguments.packed = tensor_map({head.packed, int64_t{2} * gemm.k}, gemm.m, gemm.k);
  const void* kernel = is_ping_pong(plan) ? head_kernels().score_ping_pong
                                          : head_kernels().gemms.at(std::to_underlying(head.goal));
  launch_tasks(kernel, arguments, stream, {.fills_card = head.live != nullptr});
}

void launch_merge(const LogProbMerge& merge, const LiveTokens* live, const Stream& stream) {
  launch_short(head_kernels().merge_partials, ceil_div(merge.tokens, kMergedPerBlock),
               dim3(kWarpSize, kMergedPerBlock), PartialsMerge{merge, live}, stream);
}

void launch_choice(const Head& head, const Stream& stream) {
  if (head.goal == Head::Goal::kDraw) {
    launch_short(head_kernels().merge_boxes, ceil_div(head.tokens, kMergedPerBlock),
                 dim3(kWarpSize, kMergedPerBlock), head, stream);
    return;
  }
  // About five times k candidates reach the bound.
  const bool few = head.k <= 16 && head.tokens > stream.facts().multiprocessors;
  launch_short(head_kernels().merge_lists, head.tokens, few ? 128 : Head::kMaxMergeThreads, head,
               stream);
}

}  // namespace fused_norm::cuda
