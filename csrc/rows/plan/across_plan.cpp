#include "rows/plan/across_plan.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "rows/plan/shaping.h"

// The thresholds were measured on an H200; `fused_norm.benchmarks.planners` measures them again.
namespace fused_norm {
namespace {

constexpr int64_t kAcrossColumns = int64_t{kMixedVectorLength} * kUsualVectors;  // of a thread
// Up to so many threads, one block is faster than a cluster and its exchange.
constexpr int kLargestLoneBlock = 320;
constexpr int64_t kWidestAcross = 8192;  // of 16 neighbouring rows in the largest cluster

// The most columns that stay in registers, if blocks of so many threads take `rows` each. Each
// block of a cluster needs a thread of every row for each other block.
int64_t capacity_across(int block, int rows, const DeviceFacts& device) {
  return int64_t{block / rows} * std::min(device.max_cluster, block / rows) * kAcrossColumns;
}

// Scattered loads cost less than this team's exchanges in a short launch, and than the scattered
// stores of a ragged result in all but the longest. Those of narrow rows share sectors with their
// neighbours' anyway, but the narrowest leave lanes idle.
bool gains_by_loading_across(const RowProblem& problem) {
  const int64_t elements = problem.rows * problem.width;
  if (problem.width % kMixedVectorLength != 0)
    return problem.width > 7 * kNarrow && problem.width <= kWidestAcross && elements >= 16000000;
  if (problem.width <= 2 * kAcrossColumns)
    return problem.width >= kAcrossColumns && elements >= 1000000;
  return problem.width >= 2 * kNarrow && elements >= 200000;
}

}  // namespace

void shape_across(RowPlan& plan, int rows, const RowProblem& problem, const DeviceFacts& device,
                  const PlanRequest& request) {
  plan.across = true;
  generalize(plan);
  plan.rows_per_block = rows;
  const int64_t wanted = ceil_div(problem.width, kAcrossColumns);
  const int per_warp = std::max(kWarpSize / rows, 1);
  int block = kSharedBlock;
  while (block < kMaxAcrossThreads && problem.width > capacity_across(block, rows, device))
    block *= 2;
  if (wanted * rows <= kLargestLoneBlock) block = kMaxAcrossThreads;
  const int most = request.block.value_or(block) / rows;
  const int most_blocks = std::max(std::min(device.max_cluster, most), 1);
  plan.streaming = request.streaming.value_or(wanted > int64_t{most} * most_blocks);
  const int64_t covered = plan.streaming ? power_of_two_above(wanted) : wanted;
  plan.threads = ceil_div(static_cast<int>(std::min<int64_t>(covered, most)), per_warp) * per_warp;
  plan.cluster = request.cluster.value_or(static_cast<int>(
      std::min<int64_t>(ceil_div(covered, std::max(plan.threads, 1)), most_blocks)));
}

int rows_across(const RowProblem& problem, const DeviceFacts& device) {
  constexpr int kFewest = 8;
  const int64_t elements = problem.rows * problem.width;
  // In the shortest launches, this team's long threads cost more than any scattering.
  if (!(problem.across || problem.result_across) || problem.grouped ||
      problem.access == Access::kDouble || problem.rows < kFewest || elements < 40000)
    return 0;
  if (!problem.result_across && !gains_by_loading_across(problem)) return 0;
  // Few rows that would stream are better off with a cluster each. Heavy ones have no such kernel.
  const int64_t widest = capacity_across(kMaxAcrossThreads, kFewest, device);
  if ((problem.rows < int64_t{problem.result_across ? 2 : 6} * kFewest || problem.heavy) &&
      problem.width > widest)
    return 0;
  // Stores want 64 bytes of neighbouring rows, as long as that leaves enough blocks and the rows in
  // registers. A result that runs the other way gets whole sectors from more columns instead.
  int rows = kFewest;
  if (problem.result_across && elements > 200000) {
    // In float32, half as many rows already fill those bytes, and more pay only in long launches.
    const bool many =
        elements > int64_t{device.multiprocessors} * (problem.element_size == 2 ? 16384 : 65536);
    const bool fits = problem.width <= capacity_across(2 * kSharedBlock, 4 * kFewest, device);
    const bool needs_cluster = problem.width * 2 * kFewest > kLargestLoneBlock * kAcrossColumns;
    rows = many && fits && needs_cluster ? 4 * kFewest : 2 * kFewest;
    // Columns this far apart each open a page of DRAM, and want more of it.
    if (fits && problem.rows >= 65536) rows = 8 * kFewest;
    const bool fewer_fit =
        problem.width > capacity_across(kMaxAcrossThreads, rows, device) && problem.width <= widest;
    if (fewer_fit || problem.rows < int64_t{8} * kFewest) rows = kFewest;
  }
  const int64_t parts = power_of_two_above(ceil_div(problem.width, kAcrossColumns));
  return static_cast<int>(
      std::min(std::max<int64_t>(rows, kSharedBlock / parts), power_of_two_above(problem.rows)));
}

bool transposes_first(const RowProblem& problem, const PlanRequest& request) {
  if (!problem.transposable || problem.access == Access::kDouble) return false;
  // The second launch costs as much as the scattered loads of so many elements. Those of narrow
  // rows share sectors, and lose only where the result is ragged as well.
  const int64_t elements = problem.rows * problem.width;
  const bool ragged = problem.width % kMixedVectorLength != 0 && problem.width > 16;
  const bool pays =
      problem.width >= 4 * kNarrow ? elements >= 200000 : ragged && elements >= 900000;
  // No output can take a gate, whose loads a team across memory would gather too.
  const bool leaves_gate = problem.gate_across && problem.width % kMixedVectorLength == 0 &&
                           problem.width <= kWidestAcross;
  return request.transposes.value_or(!request.across && problem.rows >= 16 && pays && !leaves_gate);
}

bool transposes_last(const RowProblem& problem, const PlanRequest& request) {
  if (!problem.result_across || problem.access == Access::kDouble) return false;
  // Such rows leave room for too few neighbours in a cluster's registers.
  const int64_t widest = problem.across ? kWidestAcross : kWidestAcross / 2;
  return request.transposes.value_or(!request.across && problem.rows >= 4 &&
                                     problem.width > widest &&
                                     problem.rows * problem.width >= 500000);
}

}  // namespace fused_norm
