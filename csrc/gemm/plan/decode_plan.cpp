#include "gemm/plan/decode_plan.h"

#include <algorithm>
#include <bit>

namespace fused_norm {
namespace {

// Two blocks of this size share a multiprocessor, so that the next kernel's weights arrive while
// this one runs.
constexpr int kSharedBytes = 112 * 1024;
constexpr int kLeastStages = 4;
constexpr int kMaxPrologueColumns = 4096;  // which leaves room for the ring on every card

// Memory delivers about this much to a multiprocessor while one kernel ends and the next begins.
constexpr int kHintedBytes = 96 * 1024;

int prologue_warps(int64_t k, int64_t vectors) {
  return static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(ceil_div(k, vectors * kSpanColumns))));
}

int64_t stages_of_a_block(const DecodePlan& plan) {
  return int64_t{ceil_div(plan.tasks, plan.blocks)} * ceil_div(plan.slabs, plan.slabs_per_stage);
}

void lay_out(DecodePlan& plan, const DecodeProblem& p, int slabs_per_stage, int stages) {
  const int columns = plan.groups * kGroupColumns;
  const int depth = plan.slab_depth();
  plan.slabs = ceil_div(p.k, depth);
  plan.slabs_per_stage = slabs_per_stage;
  plan.weight_pitch = pitch_of(p.transposed ? columns : depth);
  plan.input_pitch = pitch_of(p.normalizes ? plan.slabs * depth : depth);
  const int weight_bytes = plan.weight_pitch * (p.transposed ? depth : columns);
  plan.slab_bytes = weight_bytes + (p.normalizes ? 0 : p.m * plan.input_pitch);
  plan.stages = static_cast<int>(std::min<int64_t>(stages_of_a_block(plan), stages));
  const int ring = plan.stages * slabs_per_stage * plan.slab_bytes;
  plan.input_offset = p.normalizes ? ring : weight_bytes;
  plan.sums_offset = ring + (p.normalizes ? p.m * plan.input_pitch : 0);
  const int sums = plan.splits * std::min(p.m, kSumRows) * plan.sums_pitch();
  plan.shared_bytes = plan.sums_offset + (sums * static_cast<int>(sizeof(float)));
}

}  // namespace

bool normalizes_in_prologue(int64_t m, int64_t k, const GemmRequest& request) {
  if (k > kMaxPrologueColumns) return false;
  const int64_t rounds = ceil_div(m * prologue_warps(k, kPrologueVectors), kDecodeWarps);
  return rounds <= request.band.value_or(1);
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
    lay_out(plan, full, 1, kLeastStages);
    if (plan.shared_bytes <= shared_limit) break;
  }

  // A block's only task is one stage, if that fits. Otherwise a stage has as many weights as a full
  // slab, and with many rows the input takes most of it.
  const auto budget =
      std::min<int64_t>(request.workspace_bytes.value_or(kSharedBytes), shared_limit);
  lay_out(plan, problem, 1, 1);
  const bool resident = plan.tasks == plan.blocks &&
                        plan.shared_bytes + (int64_t{plan.slabs - 1} * plan.slab_bytes) <= budget;
  const int per_warp = ceil_div(plan.groups * plan.splits, kDecodeWarps);
  int each = resident ? plan.slabs : request.buffers.value_or(1) * (kGroupsPerWarp / per_warp);
  const auto fits = [&](int stages, int64_t bytes) {
    lay_out(plan, problem, each, stages);
    return plan.shared_bytes <= bytes;
  };
  while (each > 1 && !fits(kLeastStages, shared_limit)) --each;
  const int64_t bytes = fits(kLeastStages, budget) ? budget : shared_limit;
  int stages = kMaxStages;
  while (!fits(stages, bytes) && stages > 1) --stages;

  const int hinted = request.stages ? *request.stages * 1024 : kHintedBytes;
  if (!problem.transposed && !(resident && problem.constant_weights)) {
    const int per_row = hinted / (plan.groups * kGroupColumns) / kVectorBytes * kVectorBytes;
    plan.hinted_bytes = std::min(per_row, 2 * problem.k);
  }
  // The whole chain waits for the norm, so a small input is spread over as many warps as can be.
  if (problem.normalizes && problem.m * prologue_warps(problem.k, 1) > kDecodeWarps)
    plan.prologue_vectors = kPrologueVectors;
  plan.prologue_warps = prologue_warps(problem.k, plan.prologue_vectors);
  return plan;
}

}  // namespace fused_norm
