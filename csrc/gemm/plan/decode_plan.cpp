// The numbers here were fitted on an H200, to whole layers of models from 0.1 to 8 billion
// parameters.
#include "gemm/plan/decode_plan.h"

#include <algorithm>
#include <bit>

#include "rows/plan/shaping.h"

namespace fused_norm {
namespace {

constexpr int kReservedBytes = 2048;  // of shared memory, beside each block's own

int exponent_of(int power) {
  return std::countr_zero(static_cast<unsigned>(power));
}

// Eight splits make the most blocks, which narrow layers need to fill the card. Fewer give a block
// more columns for the input that it reads, and more steps of a short k.
int splits_for(const DecodeProblem& p, int multiprocessors) {
  constexpr int kShortK = 2048;
  const int64_t columns = p.n / multiprocessors;
  if (columns >= 320) return 2;
  return columns * kShortK / std::min(p.k, kShortK) >= 64 ? 4 : kDecodeWarps;
}

int columns_of(const DecodePlan& plan) {
  return plan.groups * kGroupColumns * plan.warps / plan.splits;
}

// With few rows, small blocks keep memory busy. With many, a block's time goes to reading its rows
// and columns from L2, which is least when it has about as many of each.
void shape_blocks(DecodePlan& plan, const DecodeProblem& p, int multiprocessors, int shared_limit) {
  constexpr int kLeastRows = 16;
  constexpr int kBytesForWideBlocks = 192 * 1024;
  const auto blocks = [&] { return ceil_div(p.n, columns_of(plan)) * ceil_div(p.m, plan.rows); };
  plan.rows = p.m;
  if (p.m <= 8) return;
  plan.groups = kMaxGroups;
  // Up to 16 rows, smaller blocks are better than a last wave that leaves a seventh of the card
  // idle.
  const int waves = ceil_div(blocks(), multiprocessors);
  if (p.m <= kLeastRows && waves <= 3 && 7 * blocks() < 6 * waves * multiprocessors)
    plan.groups = kMinGroups;
  if (p.m > 32 && plan.splits == 4 && shared_limit >= kBytesForWideBlocks) plan.warps *= 2;
  // Blocks are halved while they would leave over a third of the card idle.
  while (8 * blocks() < 5 * multiprocessors) {
    const bool rows_can_halve = plan.rows > kLeastRows && 2 * blocks() <= multiprocessors;
    if (plan.warps > kDecodeWarps) {
      plan.warps = kDecodeWarps;
    } else if (rows_can_halve && (plan.rows > columns_of(plan) || plan.groups == kMinGroups)) {
      plan.rows = ceil_div(plan.rows, 2);
    } else if (plan.groups == kMaxGroups) {
      plan.groups = kMinGroups;
    } else {
      break;
    }
  }
}

// That fit a multiprocessor; see the kernel's limit.
int blocks_by_registers(const DecodePlan& plan) {
  if (plan.warps > kDecodeWarps) return 1;
  return plan.rows <= 16 && plan.groups == kMinGroups ? 3 : 2;
}

void lay_out(DecodePlan& plan, const DecodeProblem& p, int stages, int budget) {
  const int weight_bytes = plan.warps * plan.groups * kGroupBytes;
  const int input_bytes = plan.splits * plan.rows * kStepBytes;
  const int whole_input = p.normalizes ? plan.steps * input_bytes : 0;
  plan.stage_bytes = weight_bytes + (p.normalizes ? 0 : input_bytes);
  const int fitting = (budget - whole_input) / plan.stage_bytes;
  plan.stages = std::max(std::min({stages, fitting, plan.steps}), 1);
  const int ring = plan.stages * plan.stage_bytes;
  plan.input_offset = p.normalizes ? ring : weight_bytes;
  const int sums = plan.splits * plan.rows * plan.sums_pitch();
  plan.shared_bytes = std::max(ring + whole_input, sums * static_cast<int>(sizeof(float)));
}

}  // namespace

// The whole chain waits for the norm, so it is spread over as many warps as can be.
NormTeam NormTeam::of(int rows, int width) {
  const auto spans = static_cast<int>(power_of_two_above(ceil_div(width, kSpanColumns)));
  const int warps = std::min(spans, power_of_two_below(kDecodeWarps / rows));
  return {warps, spans / warps};
}

bool normalizes_in_prologue(int64_t m, int64_t k) {
  return m <= kDecodeWarps && k <= NormTeam::kMaxWidth &&
         NormTeam::of(static_cast<int>(m), static_cast<int>(k)).vectors <=
             NormTeam::kMaxVectorsInPrologue;
}

DecodePlan plan_decode(const DecodeProblem& problem, int multiprocessors, int shared_limit,
                       const GemmRequest& request) {
  DecodePlan plan;
  plan.splits =
      std::min({power_of_two_below(
                    std::max(request.slices.value_or(splits_for(problem, multiprocessors)), 1)),
                static_cast<int>(power_of_two_above(ceil_div(problem.k, kStep))), kDecodeWarps});
  shape_blocks(plan, problem, multiprocessors, shared_limit);
  if (request.groups && !problem.normalizes)
    plan.groups = *request.groups < kMaxGroups ? kMinGroups : kMaxGroups;
  if (request.m_blocks && !problem.normalizes)
    plan.rows = ceil_div(problem.m, std::max(*request.m_blocks, 1));
  plan.split_bits = exponent_of(plan.splits);
  plan.column_bits = exponent_of(columns_of(plan));
  plan.column_blocks = ceil_div(problem.n, columns_of(plan));
  plan.step_depth = plan.splits * kStep;
  plan.steps = ceil_div(problem.k, plan.step_depth);
  if (problem.normalizes) plan.team = NormTeam::of(problem.m, problem.k);

  // Blocks take their whole share of shared memory. With room to spare, two could land on one
  // multiprocessor while another idles, which costs up to a third of the speed.
  const int blocks = plan.column_blocks * ceil_div(problem.m, plan.rows);
  const int sharing = std::min(ceil_div(blocks, multiprocessors), blocks_by_registers(plan));
  lay_out(plan, problem, std::min(request.stages.value_or(kMaxStages), kMaxStages),
          ((shared_limit + kReservedBytes) / sharing) - kReservedBytes);

  // For the same reason, the next kernel's large blocks must not arrive early.
  if (problem.m > 16) plan.trigger_step = plan.steps - plan.stages - 1;
  // About 4 MB on their way keep memory busy. More would hold up the loads of the kernels before.
  plan.window = 4 * blocks * plan.groups < 7 * kMinGroups * multiprocessors ? 2 : 1;
  if (sharing > 1 && plan.window < plan.stages) plan.paced_blocks = sharing * multiprocessors;
  return plan;
}

}  // namespace fused_norm
