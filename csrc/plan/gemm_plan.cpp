#include "plan/gemm_plan.h"

#include <algorithm>
#include <array>
#include <stdexcept>

namespace fused_norm {
namespace {

constexpr int kMaxCluster = 8;
constexpr int kMaxTwiceK = 256;
// Two blocks to a multiprocessor, each of which also takes 1 KiB for the system.
constexpr int kHalfSharedBytes = 113 * 1024;
constexpr int64_t kMaxExtent = int64_t{1} << 30;

GemmKind choose_kind(const GemmProblem& problem) {
  if (problem.log_prob) return GemmKind::kSweep;
  if (problem.n <= 256) return GemmKind::kOnce;
  if (problem.k <= 128) return GemmKind::kTwice;
  return problem.n <= 1024 ? GemmKind::kOnce : GemmKind::kWorkspace;
}

void shape_once(GemmPlan& plan, const GemmProblem& problem, const DeviceFacts& device,
                const GemmRequest& request) {
  plan.tile = request.tile.value_or(problem.n <= 64 ? 64 : (problem.n <= 128 ? 128 : 256));
  plan.n_blocks = static_cast<int>(ceil_div(problem.n, plan.tile));
  const int64_t blocks = problem.batch * ceil_div(problem.m, plan.rows()) * plan.n_blocks;
  const int64_t wanted = std::min({device.multiprocessors / blocks, problem.k / (4 * kBox),
                                   int64_t{kMaxCluster / plan.n_blocks}});
  plan.k_blocks = request.k_blocks.value_or(static_cast<int>(std::max<int64_t>(wanted, 1)));
}

void shape_sweep(GemmPlan& plan, const GemmProblem& problem, const DeviceFacts& device,
                 const GemmRequest& request) {
  plan.tile = 256;
  plan.m_blocks = request.m_blocks.value_or(problem.m > plan.rows() ? 2 : 1);
  const int row_blocks = plan.row_blocks(static_cast<int>(problem.m));
  const auto tiles = static_cast<int>(ceil_div(problem.n, plan.tile));
  plan.slices =
      std::min(tiles, request.slices.value_or(ceil_div(8 * device.multiprocessors, row_blocks)));
  plan.band = ceil_div(request.band.value_or(16), plan.m_blocks) * plan.m_blocks;
}

int choose_stages(GemmPlan plan, const GemmProblem& problem) {
  const auto k = static_cast<int>(problem.k);
  const int budget = plan.tile < 256 && plan.groups <= 2 && plan.k_blocks == 1 &&
                             plan.resident_bytes(k) <= 4 * kBoxBytes
                         ? kHalfSharedBytes
                         : kMaxSharedBytes;
  plan.stages = kMaxStages;
  if (plan.kind == GemmKind::kOnce)
    plan.stages = std::min(kMaxStages, ceil_div(k, kBox * plan.k_blocks));
  while (plan.stages > 2 && plan.shared_bytes(k) > budget) --plan.stages;
  return plan.stages;
}

bool runs(const GemmPlan& plan, const GemmProblem& problem, const DeviceFacts& device) {
  const auto k = static_cast<int>(problem.k);
  const int k_boxes = ceil_div(k, kBox);
  const bool twice = plan.kind == GemmKind::kTwice;
  return (plan.kind == GemmKind::kSweep) == problem.log_prob &&
         (plan.tile == 64 || plan.tile == 128 || plan.tile == 256) &&
         plan.groups <= (twice ? 4 : 2) && (!twice || k <= kMaxTwiceK) && plan.m_blocks <= 2 &&
         plan.cluster() <= std::min(kMaxCluster, device.max_cluster) && plan.k_blocks <= k_boxes &&
         // A stage is released only once the next one's product is under way.
         plan.stages >= std::min(2, ceil_div(k_boxes, plan.k_blocks)) &&
         plan.stages <= kMaxStages && plan.shared_bytes(k) <= kMaxSharedBytes;
}

}  // namespace

GemmPlan plan_gemm(const GemmProblem& problem, const DeviceFacts& device,
                   const GemmRequest& request) {
  for (const auto& count : {request.tile, request.groups, request.stages, request.k_blocks,
                            request.m_blocks, request.slices, request.band}) {
    if (count.value_or(1) < 1)
      throw std::invalid_argument("a requested plan needs positive counts");
  }
  GemmPlan plan;
  plan.workspace_bytes = request.workspace_bytes.value_or(problem.log_prob ? 32 << 20 : 240 << 20);
  // Coordinates and block numbers are 32 bits wide.
  const bool addressable = std::max({problem.m, problem.n, problem.k}) <= kMaxExtent &&
                           problem.batch * ceil_div(problem.m, kBox) <= kMaxExtent / kMaxCluster;
  const bool fusable = problem.fusable && addressable && problem.k > 0;
  plan.kind = request.kind.value_or(fusable ? choose_kind(problem) : GemmKind::kWorkspace);
  if (plan.kind == GemmKind::kWorkspace) return plan;
  if (!fusable) throw std::invalid_argument("no kernel runs this problem without a workspace");

  plan.groups = request.groups.value_or(problem.m <= kBox ? 1 : 2);
  if (plan.kind == GemmKind::kOnce) shape_once(plan, problem, device, request);
  if (plan.kind == GemmKind::kSweep) shape_sweep(plan, problem, device, request);
  plan.stages = request.stages.value_or(choose_stages(plan, problem));
  if (!runs(plan, problem, device))
    throw std::invalid_argument("no kernel runs " + to_string(plan));
  return plan;
}

std::string to_string(const GemmPlan& plan) {
  constexpr std::array kKindNames{"workspace", "once", "twice", "sweep"};
  std::string text = kKindNames.at(static_cast<size_t>(plan.kind));
  if (plan.kind == GemmKind::kWorkspace) return text;
  return text + " tile=" + std::to_string(plan.rows()) + "x" + std::to_string(plan.tile) +
         " stages=" + std::to_string(plan.stages) +
         " cluster(m,n,k)=" + std::to_string(plan.m_blocks) + "," + std::to_string(plan.n_blocks) +
         "," + std::to_string(plan.k_blocks) + " slices=" + std::to_string(plan.slices);
}

}  // namespace fused_norm
