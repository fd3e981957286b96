#include "gemm/plan/linear_plan.h"

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>
#include <utility>

#include "gemm/plan/ping_pong.h"

namespace fused_norm {
namespace {

constexpr int kRows = 2 * kBox;

// Estimates are in microseconds, fitted to an H200. They only have to rank the plans.
constexpr double kLaunch = 2.2;
constexpr double kNextLaunch = 1.2;
constexpr double kNextGemm = 3;
constexpr double kLastNorm = 4;                    // of a block's last tile, which no WGMMAs hide
constexpr double kFlopsPerMultiprocessor = 5.7e6;  // cuBLAS's

double transfer_time(int64_t elements, const DeviceFacts& device) {
  constexpr double kClocks = 1750;  // in a microsecond, less what a stream of reads does not reach
  return 2 * static_cast<double>(elements) /
         (device.bytes_per_clock * kClocks * device.multiprocessors);
}

double gemm_transfer_time(const LinearProblem& p, const DeviceFacts& device) {
  return transfer_time(((p.m + p.n) * p.k) + (p.m * p.n), device);
}

// An elementwise kernel's, which moves so many `elements` for each of the result's.
double pass_time(const LinearProblem& p, int elements, const DeviceFacts& device) {
  constexpr int64_t kCachedElements = 8 << 20;
  const int64_t results = p.m * p.n / (p.gated ? 2 : 1);
  return transfer_time(results * elements, device) * (results < kCachedElements ? 0.6 : 1);
}

// Of a task's WGMMAs, for each box of k.
double stage_time(const GemmPlan& plan, bool fills_card) {
  if (is_ping_pong(plan)) return 0.53;
  if (plan.tile == 256) return 0.7;
  // A narrow tile reads as much of `a` for half the work, which shows most on a full card.
  return fills_card ? 0.45 : 0.42;
}

// For each column of a tile, what the next tile's WGMMAs would not hide.
double epilogue_time(const LinearProblem& p, const LinearPlan& plan) {
  if (plan.finishes_heads || plan.normalizes || (p.activates && !p.gated)) return 0.011;
  return p.activates ? 0.006 : 0.003;
}

double fused_time(const LinearProblem& p, const LinearPlan& plan, const DeviceFacts& device) {
  const int64_t tasks = int64_t{plan.row_blocks(static_cast<int>(p.m))} * plan.slices;
  const int together = plan.normalizes ? plan.band * plan.slices : 1;
  const auto waves =
      static_cast<double>(ceil_div(tasks, device.multiprocessors / together * together));
  const double mainloop =
      stage_time(plan, tasks > device.multiprocessors) * static_cast<double>(ceil_div(p.k, kBox));
  const double epilogue = plan.tile * epilogue_time(p, plan);
  // In ping-pong only the last epilogue shows, but it has more rows and half the warps.
  const double all_tasks =
      is_ping_pong(plan) ? (waves * mainloop) + (2.5 * epilogue) : waves * (mainloop + epilogue);
  const bool passes = (p.has_norm && !plan.normalizes) || (p.has_heads && !plan.finishes_heads);
  return kLaunch + std::max(all_tasks, 1.15 * gemm_transfer_time(p, device)) +
         (plan.normalizes ? kLastNorm : 0) + (passes ? kNextLaunch + pass_time(p, 2, device) : 0);
}

// Elementwise kernels, and the elements that they move for each of the result's.
struct Passes {
  int launches;
  int elements;
};

Passes passes_of(const LinearProblem& p) {
  if (p.has_norm) return {1, 4};
  if (p.has_heads) return {1, 2};
  if (p.adds) return p.compiled ? Passes{0, 2} : Passes{1, 3};  // compiled, the next norm adds
  if (p.gated) return p.compiled || !p.activates ? Passes{1, 3} : Passes{2, 5};
  return p.activates ? Passes{p.layers, 2} : Passes{0, 0};
}

// cuBLAS has tiles of many shapes and can split k, so it keeps the whole card busy.
double library_time(const LinearProblem& p, const DeviceFacts& device) {
  const double flops = 2 * static_cast<double>(p.m * p.n) * static_cast<double>(p.k);
  const double gemm = std::max(flops / kFlopsPerMultiprocessor / device.multiprocessors,
                               gemm_transfer_time(p, device));
  const Passes passes = passes_of(p);
  return kLaunch + gemm + (kNextGemm * (p.layers - 1)) + (kNextLaunch * passes.launches) +
         pass_time(p, passes.elements, device);
}

struct Shape {
  int rows;
  int tile;
  int stages;  // all that fit
};
constexpr std::array kShapes{Shape{kRows, 256, 4}, Shape{kRows, 128, 6},
                             Shape{kLongSide, kShortSide, kPingPongStages}};

// None if the request rules the shape out, or its kernel has no epilogue for the problem.
std::optional<LinearPlan> fused_plan(const LinearProblem& problem, const Shape& shape,
                                     const DeviceFacts& device, const GemmRequest& request) {
  LinearPlan plan;
  plan.kind = GemmKind::kLinear;
  plan.tile = shape.tile;
  plan.groups = shape.rows / kBox;
  plan.stages = shape.stages;
  plan.buffers = is_ping_pong(plan) ? 1 : kMaxBuffers;
  plan.slices = static_cast<int>(ceil_div(problem.n, plan.tile));
  // Multicast is not worth an idle block for each slice, which an odd count of few rows leaves.
  const int64_t row_blocks = ceil_div(problem.m, plan.rows());
  const bool pairs = device.max_cluster > 1 &&
                     (row_blocks % 2 == 0 || row_blocks > (is_ping_pong(plan) ? 48 : 32));
  plan.m_blocks = request.m_blocks.value_or(pairs ? 2 : 1);
  // The blocks that run together then cover about as many rows as columns, and read the least.
  plan.band = ceil_div(request.band.value_or(is_ping_pong(plan) ? 8 : 16), 2) * 2;
  plan.finishes_heads = problem.head_size > 0 && problem.head_size <= plan.tile;
  if (request.kind.value_or(plan.kind) != plan.kind || plan.band < 1 || plan.m_blocks < 1 ||
      plan.m_blocks > std::min(2, device.max_cluster)) {
    throw std::invalid_argument("no kernel runs this problem as requested");
  }
  const bool wanted = request.tile.value_or(plan.tile) == plan.tile &&
                      request.groups.value_or(plan.groups) == plan.groups;
  if (!wanted || (is_ping_pong(plan) && (problem.adds || plan.finishes_heads))) return {};
  return plan;
}

// For a norm in the epilogue, the blocks that have a row's slices run together. Launches on other
// streams may each hold part of such a team, and those parts must never fill the card.
std::optional<LinearPlan> with_norm(LinearPlan plan, const DeviceFacts& device) {
  constexpr int kLeastTeams = 4;
  // A warp's buffers hold the sums of all slices.
  constexpr int kSlotBytes = 16;
  constexpr int kMostSlices = kMaxBuffers * kStagingBytes / (kWarpRows * kSlotBytes);
  if (plan.slices > kMostSlices ||
      plan.slices * plan.m_blocks > device.multiprocessors / kLeastTeams) {
    return {};
  }
  plan.band = plan.m_blocks;
  plan.normalizes = true;
  return plan;
}

}  // namespace

LinearPlan plan_linear(const LinearProblem& problem, const DeviceFacts& device,
                       const GemmRequest& request) {
  // Coordinates and task numbers are 32 bits wide.
  const bool fusable =
      problem.fusable && std::max({problem.m, problem.n, problem.k}) <= kMaxGemmExtent &&
      ceil_div(problem.m, kRows) * ceil_div(problem.n, kRows) <= kMaxGemmExtent / 2;
  if (!fusable && request.kind == GemmKind::kLinear)
    throw std::invalid_argument("no kernel runs this problem without a workspace");
  if (!fusable || request.kind == GemmKind::kWorkspace) return {};

  // A test that asks for our kernel gets the norm there too.
  const auto rank = [&](const LinearPlan& plan) {
    return std::pair(request.kind && !plan.normalizes, fused_time(problem, plan, device));
  };
  std::optional<LinearPlan> best;
  const auto consider = [&](const std::optional<LinearPlan>& plan) {
    if (plan && (!best || rank(*plan) < rank(*best))) best = plan;
  };
  for (const Shape& shape : kShapes) {
    const std::optional<LinearPlan> plan = fused_plan(problem, shape, device, request);
    consider(plan);
    if (plan && problem.plain_norm) consider(with_norm(*plan, device));
  }
  if (!best) throw std::invalid_argument("no kernel runs this problem as requested");
  const bool wins = request.kind || rank(*best).second <= library_time(problem, device);
  return wins ? *best : LinearPlan{};
}

}  // namespace fused_norm
