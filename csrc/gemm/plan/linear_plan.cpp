#include "gemm/plan/linear_plan.h"

#include <algorithm>
#include <stdexcept>

namespace fused_norm {
namespace {

constexpr int kRows = 2 * kBox;
constexpr int64_t kMaxExtent = int64_t{1} << 30;

// Estimates are in microseconds, fitted to an H200. They only have to rank the plans.
constexpr double kLaunch = 2.2;
constexpr double kNextLaunch = 1.2;
constexpr double kNextGemm = 3;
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

double fused_time(const LinearProblem& p, const GemmPlan& plan, const DeviceFacts& device) {
  const int64_t tasks = ceil_div(p.m, kRows) * plan.slices;
  // A narrow tile reads as much of `a` for half the work, which shows most on a full card.
  const double narrow = tasks > device.multiprocessors ? 0.45 : 0.42;
  const double per_box = plan.tile == 256 ? 0.7 : narrow;
  const bool takes_heads = p.epilogue_takes_heads(plan);
  // What the next tile's multiplications do not hide.
  const double epilogue = plan.tile * (takes_heads || (p.activates && !p.gated) ? 0.011 : 0.003);
  const double per_task = (per_box * static_cast<double>(ceil_div(p.k, kBox))) + epilogue;
  const auto waves = static_cast<double>(ceil_div(tasks, device.multiprocessors));
  const bool passes = p.normalizes || (p.has_heads && !takes_heads);
  return kLaunch + std::max(waves * per_task, 1.15 * gemm_transfer_time(p, device)) +
         (passes ? kNextLaunch + pass_time(p, 2, device) : 0);
}

// Elementwise kernels, and the elements that they move for each of the result's.
struct Passes {
  int launches;
  int elements;
};

Passes passes_of(const LinearProblem& p) {
  if (p.normalizes) return {1, 4};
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

GemmPlan fused_plan(const LinearProblem& problem, int tile, const DeviceFacts& device,
                    const GemmRequest& request) {
  GemmPlan plan;
  plan.kind = request.kind.value_or(GemmKind::kLinear);
  plan.tile = tile;
  // Multicast is not worth an idle block for each slice, which an odd count of few rows leaves.
  const int64_t row_blocks = ceil_div(problem.m, kRows);
  const bool pairs = device.max_cluster > 1 && (row_blocks % 2 == 0 || row_blocks > 32);
  plan.m_blocks = request.m_blocks.value_or(pairs ? 2 : 1);
  // The blocks that run together then cover about as many rows as columns, and read the least.
  plan.band = ceil_div(request.band.value_or(16), 2) * 2;
  plan.buffers = kMaxBuffers;
  plan.stages = tile == 256 ? 4 : 6;  // all that fit
  if (plan.kind != GemmKind::kLinear || (tile != 128 && tile != 256) || plan.band < 1 ||
      plan.m_blocks < 1 || plan.m_blocks > std::min(2, device.max_cluster)) {
    throw std::invalid_argument("no kernel runs " + to_string(plan));
  }
  plan.slices = static_cast<int>(ceil_div(problem.n, tile));
  return plan;
}

}  // namespace

GemmPlan plan_linear(const LinearProblem& problem, const DeviceFacts& device,
                     const GemmRequest& request) {
  // Coordinates and task numbers are 32 bits wide.
  const bool fusable = problem.fusable &&
                       std::max({problem.m, problem.n, problem.k}) <= kMaxExtent &&
                       ceil_div(problem.m, kRows) * ceil_div(problem.n, kRows) <= kMaxExtent / 2;
  if (!fusable && request.kind == GemmKind::kLinear)
    throw std::invalid_argument("no kernel runs this problem without a workspace");
  if (!fusable || request.kind == GemmKind::kWorkspace) return {};

  const auto time = [&](const GemmPlan& plan) { return fused_time(problem, plan, device); };
  const GemmPlan plan =
      std::ranges::min({fused_plan(problem, request.tile.value_or(256), device, request),
                        fused_plan(problem, request.tile.value_or(128), device, request)},
                       {}, time);
  return request.kind || time(plan) <= library_time(problem, device) ? plan : GemmPlan{};
}

}  // namespace fused_norm
