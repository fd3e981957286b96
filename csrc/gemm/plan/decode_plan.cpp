#include "gemm/plan/decode_plan.h"

#include <algorithm>
#include <bit>

namespace fused_norm {
namespace {

constexpr int kBytesForWidestTask = 112 * 1024;
constexpr int kMaxPrologueColumns = 4096;  // which leaves room for the ring on every card

// Memory delivers about this much to a multiprocessor while one kernel ends and the next begins.
constexpr int kHintedBytes = 128 * 1024;

int prologue_warps(int64_t k, int64_t vectors) {
  return static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(ceil_div(k, vectors * kSpanColumns))));
}

int64_t stages_of_a_block(const DecodePlan& plan) {
  return int64_t{ceil_div(plan.tasks, plan.blocks)} * ceil_div(plan.slabs, plan.slabs_per_stage);
}

void lay_out(DecodePlan& plan, const DecodeProblem& p, int slabs_per_stage) {
  const int columns = plan.groups * kGroupColumns;
  const int depth = plan.slab_depth();
  plan.slabs = ceil_div(p.k, depth);
  plan.slabs_per_stage = slabs_per_stage;
  plan.weight_pitch = pitch_of(p.transposed ? columns : depth);
  plan.input_pitch = pitch_of(p.normalizes ? plan.slabs * depth : depth);
  const int weight_bytes = plan.weight_pitch * (p.transposed ? depth : columns);
  plan.slab_bytes = weight_bytes + (p.normalizes ? 0 : p.m * plan.input_pitch);
  const auto stages = static_cast<int>(std::min<int64_t>(stages_of_a_block(plan), kDecodeStages));
  const int ring = stages * slabs_per_stage * plan.slab_bytes;
  plan.input_offset = p.normalizes ? ring : weight_bytes;
  plan.sums_offset = ring + (p.normalizes ? p.m * plan.input_pitch : 0);
  const int sums = plan.splits * std::min(p.m, kSumRows) * plan.sums_pitch();
  plan.shared_bytes = plan.sums_offset + (sums * static_cast<int>(sizeof(float)));
}

}  // namespace

bool normalizes_in_prologue(int64_t m, int64_t k) {
  if (k > kMaxPrologueColumns) return false;
  return m * prologue_warps(k, kPrologueVectors) <= kDecodeWarps;
}

DecodePlan plan_decode(const DecodeProblem& problem, int multiprocessors, int shared_limit,
                       const GemmRequest& request) {
  DecodePlan plan;
  const int all = problem.n / kGroupColumns;
  const int widest = shared_limit > kBytesForWidestTask ? kMaxTaskColumns : kMaxTaskColumns / 2;
  const int most = widest / kGroupColumns;
  plan.groups = ceil_div(all, multiprocessors * ceil_div(all, multiprocessors * most));
  // A gate needs its factor, and transposed weights a whole sector.
  if (problem.gated || problem.transposed) plan.groups += plan.groups % 2;
  const auto across = static_cast<unsigned>(ceil_div(plan.groups, kGroupsPerWarp));
  plan.splits = kDecodeWarps / static_cast<int>(std::bit_ceil(across));
  plan.tasks = ceil_div(all, plan.groups);
  plan.blocks = ceil_div(plan.tasks, ceil_div(plan.tasks, multiprocessors));
  // Fewer splits allow shorter stages, which a card with less shared memory needs for a full batch.
  const DecodeProblem full{kMaxDecodeRows, problem.n, problem.k, problem.gated, problem.transposed};
  for (; plan.splits > 2; plan.splits /= 2) {
    lay_out(plan, full, 1);
    if (plan.shared_bytes <= shared_limit) break;
  }

  // Each stage costs two barriers, so stages are as long as they can be.
  const auto budget =
      std::min<int64_t>(request.workspace_bytes.value_or(shared_limit), shared_limit);
  lay_out(plan, problem, 1);
  auto each = static_cast<int>(std::clamp<int64_t>(budget / plan.slab_bytes, 1, plan.slabs));
  for (; each > 1; --each) {
    lay_out(plan, problem, each);
    if (plan.shared_bytes <= budget) break;
  }
  lay_out(plan, problem, static_cast<int>(even_piece(plan.slabs, each)));

  const int stage_bytes = plan.slabs_per_stage * plan.slab_depth() * plan.groups * kVectorBytes;
  const bool loads_all = problem.constant_weights && stages_of_a_block(plan) <= kDecodeStages;
  const int hinted = request.stages ? *request.stages * 1024 : kHintedBytes;
  plan.hinted_stages = loads_all ? 0 : ceil_div(hinted, stage_bytes);
  // The whole chain waits for the norm, so a small input is spread over as many warps as can be.
  if (problem.normalizes && problem.m * prologue_warps(problem.k, 1) > kDecodeWarps)
    plan.prologue_vectors = kPrologueVectors;
  plan.prologue_warps = prologue_warps(problem.k, plan.prologue_vectors);
  return plan;
}

}  // namespace fused_norm
