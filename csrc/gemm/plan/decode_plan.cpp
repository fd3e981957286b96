#include "gemm/plan/decode_plan.h"

#include <algorithm>
#include <bit>

namespace fused_norm {
namespace {

// Two blocks of this size share a multiprocessor, so that the next kernel's weights arrive while
// this one runs.
constexpr int kSharedBytes = 112 * 1024;
constexpr int kMaxPrologueColumns = 4096;  // which leaves room for the ring on every card

void lay_out(DecodePlan& plan, const DecodeProblem& p, int depth) {
  const int columns = plan.groups * kGroupColumns;
  plan.depth = depth;
  plan.weight_pitch = pitch_of(p.transposed ? columns : depth);
  plan.input_pitch = pitch_of(p.normalizes ? ceil_div(p.k, kStep) * kStep : depth);
  const int weight_bytes = plan.weight_pitch * (p.transposed ? depth : columns);
  plan.stage_bytes = weight_bytes + (p.normalizes ? 0 : p.m * plan.input_pitch);
  const int64_t used = int64_t{ceil_div(plan.tasks, plan.blocks)} * ceil_div(p.k, depth);
  const int ring = static_cast<int>(std::min<int64_t>(used, kDecodeStages)) * plan.stage_bytes;
  plan.input_offset = p.normalizes ? ring : weight_bytes;
  plan.sums_offset = ring + (p.normalizes ? (p.m + 2) * plan.input_pitch : 0);
  const int sums = plan.splits * std::min(p.m, kDecodeWarps) * plan.sums_pitch();
  plan.shared_bytes = plan.sums_offset + (sums * static_cast<int>(sizeof(float)));
}

}  // namespace

bool normalizes_in_prologue(int64_t m, int64_t k, const GemmRequest& request) {
  if (k > kMaxPrologueColumns) return false;
  const int64_t rounds =
      ceil_div(m * prologue_warps(static_cast<int>(k), kPrologueVectors), kDecodeWarps);
  return rounds <= request.band.value_or(2);
}

DecodePlan plan_decode(const DecodeProblem& problem, int multiprocessors, int shared_limit,
                       const GemmRequest& request) {
  DecodePlan plan;
  const int all = problem.n / kGroupColumns;
  const int blocks = request.slices.value_or(multiprocessors);
  const int widest = shared_limit > kSharedBytes ? kMaxTaskColumns : kMaxTaskColumns / 2;
  const int most = request.tile.value_or(widest) / kGroupColumns;
  plan.groups = ceil_div(all, blocks * ceil_div(all, blocks * most));
  // A gate needs its factor, and transposed weights a whole sector.
  if (problem.gated || problem.transposed) plan.groups += plan.groups % 2;
  const auto across = static_cast<unsigned>(ceil_div(plan.groups, kGroupsPerWarp));
  plan.splits = kDecodeWarps / static_cast<int>(std::bit_ceil(across));
  plan.tasks = ceil_div(all, plan.groups);
  plan.blocks = ceil_div(plan.tasks, ceil_div(plan.tasks, blocks));
  // Fewer splits allow shorter stages, which a card with less shared memory needs for a full batch.
  const DecodeProblem full{kMaxDecodeRows, problem.n, problem.k, problem.gated, problem.transposed};
  for (; plan.splits > 2; plan.splits /= 2) {
    lay_out(plan, full, kStep * plan.splits);
    if (plan.shared_bytes <= shared_limit) break;
  }

  // With more rows, the input takes most of a stage.
  const int wanted = problem.m > 16 ? shared_limit : kSharedBytes;
  const auto budget = std::min<int64_t>(request.workspace_bytes.value_or(wanted), shared_limit);
  const int least = kStep * plan.splits;
  const int steps = ceil_div(problem.k, least);
  const int64_t step_bytes = int64_t{2} * kGroupColumns * plan.groups * least;
  auto each = static_cast<int>(std::min<int64_t>(steps, (budget / step_bytes) + 1));
  for (; each > 1; --each) {
    lay_out(plan, problem, each * least);
    if (plan.shared_bytes <= budget) break;
  }
  lay_out(plan, problem, static_cast<int>(even_piece(steps, each)) * least);
  return plan;
}

}  // namespace fused_norm
