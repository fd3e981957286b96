#include "gemm/plan/gemm_plan.h"

#include <algorithm>
#include <array>
#include <format>
#include <limits>
#include <stdexcept>
#include <utility>

namespace fused_norm {
namespace {

constexpr int kShallowK = 128;
constexpr int kMaxRecomputeK = 256;
// Two blocks to a multiprocessor, each of which also takes 1 KiB for the system.
constexpr int kHalfSharedBytes = 113 * 1024;

int max_cluster(const DeviceFacts& device) {
  return std::min(kMaxGemmCluster, device.max_cluster);
}

// The most columns that a cluster holds in its registers.
int max_single_pass_n(const DeviceFacts& device) {
  return 256 * max_cluster(device);
}

int64_t count_blocks(const GemmProblem& problem, int groups) {
  return problem.batch * ceil_div(problem.m, groups * kBox);
}

int usual_groups(const GemmProblem& problem) {
  return problem.m <= kBox ? 1 : 2;
}

double count_logits(const GemmProblem& p) {
  return static_cast<double>(p.batch) * static_cast<double>(p.m * p.n);
}

// Estimates are in microseconds, fitted to an H100 and an H200; `fused_norm.benchmarks.planners`
// measures them again. They only have to rank the plans.
double memory_time(const GemmProblem& p) {
  const auto elements =
      static_cast<double>(p.batch) * static_cast<double>((p.m + p.n) * p.k + p.m * p.n);
  return 2 * elements / 2.8e6;
}

double workspace_time(const GemmProblem& p) {
  const double logits = count_logits(p);
  const auto k = static_cast<double>(p.k);
  // The row kernel starts while the direct GEMM still runs.
  if (p.direct_time) return *p.direct_time + 1.2 + logits * 2.1e-6;
  // An n that is no multiple of 8 takes a slow kernel, or a second pass over `a`.
  const double ragged = p.n % 8 == 0 ? 0 : 5 + 1e-3 * k + memory_time({p.batch, p.m, 8, p.k});
  const double multiply = 2 * logits * k / (p.aligned ? 700e6 : 90e6);
  const double beyond_l2 = std::max(logits - 6e6, 0.0);
  const double launches = 3.8 + 4e-4 * std::min(k, 4096.0);  // cuBLAS divides a long k
  return launches + 1.1 * std::max(multiply, memory_time(p)) + ragged + logits * 2.1e-6 +
         beyond_l2 * 1.2e-6;
}

struct SinglePassShape {
  int groups;
  int tile;
  double per_k_box;     // with a multiprocessor to itself
  double shared_k_box;  // with a second block on it; 0 if there is no room for one
  double per_normalize;
};
constexpr std::array kDeepShapes{SinglePassShape{1, 64, 0.21, 0.33, 1},
                                 SinglePassShape{1, 128, 0.3, 0.48, 1.5},
                                 SinglePassShape{2, 256, 0.6, 0, 3.3}};

double single_pass_time(const SinglePassShape& shape, const GemmProblem& problem,
                        const DeviceFacts& device) {
  const int64_t n_blocks = ceil_div(problem.n, shape.tile);
  if (n_blocks > max_cluster(device)) return std::numeric_limits<double>::infinity();
  const int64_t blocks = count_blocks(problem, shape.groups) * n_blocks;
  // Clusters of more than two blocks leave some multiprocessors unused in each group of 16 or 18.
  const int64_t in_group = std::min<int64_t>(18 / n_blocks * n_blocks, 16);
  const int64_t usable = n_blocks > 2
                             ? std::max(device.multiprocessors * in_group * 10 / 176, n_blocks)
                             : device.multiprocessors;
  const bool shared = shape.shared_k_box > 0 && blocks > usable;
  const double per_block = static_cast<double>(ceil_div(problem.k, kBox)) *
                               (shared ? shape.shared_k_box : shape.per_k_box) +
                           shape.per_normalize + (n_blocks > 1 ? 1 : 0);
  const auto waves = static_cast<double>(ceil_div(blocks, shared ? 2 * usable : usable));
  return 1 + std::max(waves * per_block, memory_time(problem));
}

const SinglePassShape& best_deep_shape(const GemmProblem& problem, const DeviceFacts& device) {
  return *std::ranges::min_element(kDeepShapes, {}, [&](const SinglePassShape& shape) {
    return single_pass_time(shape, problem, device);
  });
}

// Only a small GEMM leaves multiprocessors idle, and then it waits for each block's k, a tile's
// epilogue and the merge.
double reduce_time(const GemmProblem& problem, const DeviceFacts& device) {
  const int64_t tiles = count_blocks(problem, 2) * ceil_div(problem.n, 256);
  if (tiles >= device.multiprocessors) return 0;
  return 7 + std::max(0.6 * static_cast<double>(ceil_div(problem.k, kBox)), memory_time(problem));
}

// The fewest slices that keep the device busy: each further block starts with an empty pipeline.
int choose_slices(int64_t row_blocks, int tiles, const GemmProblem& problem,
                  const DeviceFacts& device) {
  constexpr int kMostWaves = 8;
  constexpr int64_t kStartInK = 1024;  // a block's start costs as much as this much of k
  int best = 1;
  int64_t least = INT64_MAX;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const auto slices =
        static_cast<int>(std::clamp<int64_t>(int64_t{waves} * device.multiprocessors / row_blocks,
                                             1, std::min(tiles, problem.max_slices)));
    const int64_t cost = ceil_div(row_blocks * slices, device.multiprocessors) *
                         (ceil_div(tiles, slices) * (problem.k + 256) + kStartInK);
    // Blocks that start together share what they read, which is worth a few idle multiprocessors.
    if (cost + cost / 20 < least) {
      best = slices;
      least = cost;
    }
  }
  return best;
}

void shape_slices(GemmPlan& plan, const GemmProblem& problem, const DeviceFacts& device,
                  const GemmRequest& request) {
  plan.tile = kSliceTile;
  // Pairs of blocks share `b`, unless a head's few row blocks would need an empty one for that.
  const int64_t own = ceil_div(problem.m, plan.rows());
  const bool pairs = own > 1 && (!problem.log_prob || own % 2 == 0 || own >= 8);
  plan.m_blocks = request.m_blocks.value_or(pairs && device.max_cluster > 1 ? 2 : 1);
  const int row_blocks = plan.row_blocks(static_cast<int>(problem.m));
  const auto tiles = static_cast<int>(ceil_div(problem.n, plan.tile));
  const int slices =
      request.slices.value_or(choose_slices(problem.batch * row_blocks, tiles, problem, device));
  plan.tiles_per_slice = ceil_div(tiles, std::min(slices, problem.max_slices));
  plan.slices = ceil_div(tiles, plan.tiles_per_slice);
  constexpr int64_t kBandBytes = 32 << 20;
  const auto band =
      static_cast<int>(std::clamp<int64_t>(kBandBytes / (plan.rows() * problem.k * 2), 1, 64));
  plan.band = ceil_div(request.band.value_or(band), plan.m_blocks) * plan.m_blocks;
}

// Its totals count as workspace, and its warps are numbered in 32 bits.
bool can_rescale(const GemmProblem& problem, int64_t workspace_bytes) {
  const double tiles = static_cast<double>(problem.batch * problem.m) *
                       static_cast<double>(ceil_div(problem.n, kSliceTile));
  return problem.half_result &&
         8 * tiles <= static_cast<double>(std::min(workspace_bytes, kMaxGemmExtent));
}

double rescale_time(const GemmProblem& problem, const DeviceFacts& device) {
  GemmPlan plan;
  plan.groups = usual_groups(problem);
  shape_slices(plan, problem, device, {});
  const int64_t blocks = problem.batch * plan.row_blocks(static_cast<int>(problem.m)) * plan.slices;
  const auto tiles = static_cast<double>(ceil_div(blocks, device.multiprocessors) *
                                         plan.tiles_per_slice * plan.groups);
  const double per_tile =
      0.32 * static_cast<double>(ceil_div(problem.k, kBox)) + (problem.n % 8 == 0 ? 1.1 : 2.3);
  // The second pass is twice as fast over what is still in L2.
  const double logits = count_logits(problem);
  return 5.3 + std::max(tiles * per_tile, 1.1 * memory_time(problem)) + logits * 1e-6 +
         std::max(logits - 12e6, 0.0) * 0.9e-6;
}

GemmKind choose_kind(const GemmProblem& problem, const DeviceFacts& device,
                     int64_t workspace_bytes) {
  if (problem.log_prob) {
    return problem.many_steps || reduce_time(problem, device) <= workspace_time(problem)
               ? GemmKind::kReduce
               : GemmKind::kWorkspace;
  }
  // One row would use a 64th of each WGMMA.
  if (problem.m == 1 && (problem.n > 256 || problem.copied)) return GemmKind::kWorkspace;
  // A single pass takes at least this long, and has little to gain from the logits of a few rows.
  constexpr double kShortestSinglePass = 2.6;
  if (problem.direct_time && problem.k <= kShallowK &&
      (problem.m <= 4 || workspace_time(problem) < kShortestSinglePass))
    return GemmKind::kWorkspace;
  // The second GEMM of so short a k costs less than the largest cluster.
  if (problem.k <= kBox && problem.n > max_single_pass_n(device) - 256 &&
      count_blocks(problem, 2) >= int64_t{2} * device.multiprocessors) {
    return GemmKind::kRecompute;
  }
  // A block of kRecompute goes through its columns alone, so few blocks would leave the device
  // idle. It takes more of them to hide the stores of unaligned rows.
  const bool busy =
      problem.m >= kBox / 2 &&
      count_blocks(problem, 1) * 3 >= int64_t{problem.n % 8 == 0 ? 2 : 4} * device.multiprocessors;
  if (problem.n > max_single_pass_n(device) && problem.k <= kMaxRecomputeK && busy)
    return GemmKind::kRecompute;
  if (problem.n <= max_single_pass_n(device) && problem.k <= kShallowK)
    return GemmKind::kSinglePass;
  // With few rows and a long k, cuBLAS wins by dividing k among the multiprocessors.
  const double single_pass = single_pass_time(best_deep_shape(problem, device), problem, device);
  const double workspace = workspace_time(problem);
  if (can_rescale(problem, workspace_bytes) &&
      rescale_time(problem, device) < std::min(single_pass, workspace))
    return GemmKind::kRescale;
  return single_pass <= workspace ? GemmKind::kSinglePass : GemmKind::kWorkspace;
}

void shape_single_pass(GemmPlan& plan, const GemmProblem& problem, const DeviceFacts& device,
                       const GemmRequest& request) {
  if (problem.k > kShallowK) {
    const SinglePassShape& shape = best_deep_shape(problem, device);
    plan.tile = shape.tile;
    plan.groups = std::min(plan.groups, shape.groups);
  } else {
    // Normalising is most of the work: two blocks to a multiprocessor take turns at it, and a
    // padded column costs as much as a real one.
    const bool less_padding =
        problem.n <= max_single_pass_n(device) / 2 && ceil_div(problem.n, 128) % 2 == 1;
    plan.tile = less_padding ? 128 : 256;
    if (problem.n <= kBox) plan.tile = kBox;
    if (plan.tile == 256 || problem.n <= 128) plan.groups = 1;
    // While all blocks run at once, the narrowest are done first.
    for (const int tile : {128, kBox}) {
      const int64_t n_blocks = ceil_div(problem.n, tile);
      if (n_blocks > max_cluster(device) || tile > plan.tile ||
          count_blocks(problem, 1) * n_blocks > int64_t{2} * device.multiprocessors)
        continue;
      plan.tile = tile;
      plan.groups = 1;
    }
  }
  plan.tile = request.tile.value_or(plan.tile);
  plan.groups = request.groups.value_or(plan.groups);
  plan.slices = plan.n_blocks = static_cast<int>(ceil_div(problem.n, plan.tile));
  const bool shares_b = plan.n_blocks == 1 && plan.tile == 256 && problem.k >= 1024 &&
                        problem.m >= int64_t{16} * plan.rows() && device.max_cluster > 1;
  plan.m_blocks = request.m_blocks.value_or(shares_b ? 2 : 1);
}

// Two blocks share a multiprocessor if each needs only half of its registers and shared memory.
bool shares_multiprocessor(const GemmPlan& plan, int64_t k) {
  return plan.groups == 1 || (plan.groups == 2 && plan.tile < 256 &&
                              plan.resident_bytes(static_cast<int>(k)) <= 4 * kBoxBytes);
}

// The groups to a block that finish soonest. Each group on a multiprocessor adds 0.42 of what a
// tile's latencies cost.
int choose_recompute_groups(GemmPlan plan, const GemmProblem& problem, const DeviceFacts& device) {
  int best = 1;
  double least = std::numeric_limits<double>::infinity();
  for (plan.groups = 1; plan.groups <= 4; ++plan.groups) {
    const int64_t each = ceil_div(count_blocks(problem, plan.groups), device.multiprocessors);
    const int64_t waves = ceil_div(each, shares_multiprocessor(plan, problem.k) ? 2 : 1);
    const double time = static_cast<double>(waves) + 0.42 * static_cast<double>(each * plan.groups);
    if (time < least) {
      best = plan.groups;
      least = time;
    }
  }
  return best;
}

// With a short k, stores are what a block waits for, so buffers come before all but two stages.
void divide_shared_memory(GemmPlan& plan, const GemmProblem& problem, const DeviceFacts& device,
                          const GemmRequest& request) {
  const auto k = static_cast<int>(problem.k);
  const bool alone = plan.kind == GemmKind::kReduce ||
                     (plan.kind == GemmKind::kRescale &&
                      count_blocks(problem, plan.groups) * plan.slices <= device.multiprocessors);
  const int room = !alone && shares_multiprocessor(plan, k) ? kHalfSharedBytes : kMaxSharedBytes;
  const auto most = [&](int& count, std::optional<int> requested, int low, int high) {
    count = requested.value_or(high);
    while (!requested && count > low && plan.shared_bytes(k) > room) --count;
  };
  const int buffers = problem.log_prob ? 0 : std::min(plan.tile / kBox, kMaxBuffers);
  plan.stages = request.stages.value_or(2);
  most(plan.buffers, request.buffers, 1, k <= kShallowK ? buffers : std::min(buffers, 1));
  most(plan.stages, request.stages, 2, kMaxStages);
  most(plan.buffers, request.buffers, 1, buffers);
}

bool runs(const GemmPlan& plan, const GemmProblem& problem, const DeviceFacts& device) {
  const auto k = static_cast<int>(problem.k);
  const bool recomputes = plan.kind == GemmKind::kRecompute;
  return plan.kind != GemmKind::kLinear && (plan.kind == GemmKind::kReduce) == problem.log_prob &&
         (plan.tile == 64 || plan.tile == 128 || plan.tile == 256) &&
         plan.groups <= (plan.tile == 256 ? 2 : 4) && (!recomputes || k <= kMaxRecomputeK) &&
         plan.buffers <= kMaxBuffers &&
         (plan.kind != GemmKind::kRescale || can_rescale(problem, plan.workspace_bytes)) &&
         plan.m_blocks <= (plan.n_blocks == 1 ? 2 : 1) && plan.cluster() <= max_cluster(device) &&
         // A stage is released only once the next one's WGMMA is under way.
         plan.stages >= 2 && plan.stages <= kMaxStages && plan.shared_bytes(k) <= kMaxSharedBytes;
}

}  // namespace

GemmPlan plan_gemm(const GemmProblem& problem, const DeviceFacts& device,
                   const GemmRequest& request) {
  for (const auto& count : {request.tile, request.groups, request.stages, request.buffers,
                            request.m_blocks, request.slices, request.band}) {
    if (count.value_or(1) < 1)
      throw std::invalid_argument("a requested plan needs positive counts");
  }
  GemmPlan plan;
  plan.workspace_bytes = request.workspace_bytes.value_or(problem.log_prob ? 32 << 20 : 240 << 20);
  // Coordinates and block numbers are 32 bits wide.
  const bool addressable =
      std::max({problem.m, problem.n, problem.k}) <= kMaxGemmExtent &&
      problem.batch * ceil_div(problem.m, kBox) <= kMaxGemmExtent / kMaxGemmCluster;
  const bool fusable = problem.fusable && addressable && problem.k > 0;
  plan.kind = request.kind.value_or(fusable ? choose_kind(problem, device, plan.workspace_bytes)
                                            : GemmKind::kWorkspace);
  if (plan.kind == GemmKind::kWorkspace) return plan;
  if (!fusable) throw std::invalid_argument("no kernel runs this problem without a workspace");

  plan.groups = request.groups.value_or(usual_groups(problem));
  if (plan.kind == GemmKind::kSinglePass) shape_single_pass(plan, problem, device, request);
  if (plan.kind == GemmKind::kRecompute) {
    plan.groups = request.groups.value_or(choose_recompute_groups(plan, problem, device));
    plan.tiles_per_slice = static_cast<int>(ceil_div(problem.n, plan.tile));
  }
  if (plan.kind == GemmKind::kReduce || plan.kind == GemmKind::kRescale)
    shape_slices(plan, problem, device, request);
  divide_shared_memory(plan, problem, device, request);
  if (!runs(plan, problem, device))
    throw std::invalid_argument("no kernel runs " + to_string(plan));
  return plan;
}

std::string to_string(const GemmPlan& plan) {
  constexpr std::array kKindNames{"workspace", "single_pass", "recompute", "reduce",
                                  "rescale",   "linear",      "decode"};
  const char* kind = kKindNames.at(std::to_underlying(plan.kind));
  if (plan.kind == GemmKind::kWorkspace) return kind;
  return std::format("{} tile={}x{} stages={} buffers={} cluster={}x{} slices={}", kind,
                     plan.rows(), plan.tile, plan.stages, plan.buffers, plan.m_blocks,
                     plan.n_blocks, plan.slices);
}

}  // namespace fused_norm
