#include "torch/execute.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>

#ifdef FN_WITH_CUDA
#include "cuda/launch.h"
#include "torch/cuda_across.h"
#include "torch/cuda_stream.h"
#endif

#include "core/arithmetic.h"
#include "rows/cpu/kernels.h"
#include "rows/ops/log_prob.h"
#include "rows/ops/norm.h"
#include "rows/ops/rotate.h"
#include "rows/ops/softmax.h"
#include "rows/plan/across_plan.h"
#include "torch/cpu_across.h"

namespace fused_norm {
namespace {

// Fewer elements than this are done before a second thread has woken up.
constexpr int64_t kElementsPerTask = 16384;
constexpr int64_t kElementsPerRow = 64;  // what a row's reductions cost beside its elements

// Whether a softmax along another dimension than the last can give each row a lane.
bool suits_lanes(const Rows& rows) {
  return rows.extent[0].size >= 8 && has_adjacent_rows(rows, Softmax::kInput) &&
         has_adjacent_rows(rows, Softmax::kResult) && !rows.features.has(Softmax::kQuery) &&
         !rows.features.has(Softmax::kMaximum) && classify(rows) != Access::kDouble;
}

template <class Op>
void run_on_cpu(const Op& op) {
  Features outputs;
  if constexpr (Op::kOutputs > 0) outputs.bits = ((1U << Op::kOutputs) - 1) << Op::kResult;
  const AcrossBlocks blocks(op.rows, outputs);
  if constexpr (std::is_same_v<Op, Softmax>) {
    static const auto in_lanes = FN_AVX_KERNEL_OR(nullptr, cpu_instruction_set(), run_in_lanes);
    // Fewer than eight rows are transposed without vectors.
    if (in_lanes != nullptr && suits_lanes(op.rows) &&
        (op.rows.width <= cpu::kShortWidth || blocks.most_rows() < 8)) {
      return at::parallel_for(0, op.rows.count, ceil_div(kElementsPerTask, op.rows.width),
                              [&](uint32_t begin, uint32_t end) { in_lanes(op, begin, end); });
    }
  }
  if constexpr (Op::kOutputs > 0) {
    if (blocks.is_cramped()) {
      Op moved = op;
      if (transpose_into_outputs(moved.rows, Op::kStreamedInputs, Op::kResult))
        return run_on_cpu(moved);
    }
  }
  static const auto kernel = FN_CPU_KERNEL(cpu_instruction_set(), run_rows<Op>);
  const auto run_rows = [](const Op& part, uint32_t begin, uint32_t end) {
    kernel(part, describe_problem(part.rows, Op::kStreamedInputs, Op::kParameters), begin, end);
  };
  const auto run = [&](uint32_t begin, uint32_t end) {
    if (blocks.most_rows() == 0) return run_rows(op, begin, end);
    for (Op block = op; begin < end; begin += block.rows.count) {
      blocks.load(begin, end, block.rows);
      run_rows(block, 0, block.rows.count);
      blocks.store(begin, block.rows);
    }
  };
  at::parallel_for(0, op.rows.count, ceil_div(kElementsPerTask, op.rows.width + kElementsPerRow),
                   run);
}

#ifdef FN_WITH_CUDA
template <class Op>
RowProblem problem_of(const Rows& rows) {
  RowProblem problem = describe_problem(rows, Op::kStreamedInputs, Op::kParameters);
  Features features = rows.features;
  features.set(kWideParameters, problem.wide_parameters && problem.access < Access::kMixed);
  if (!is_specialized<Op>(features, Detail::kFine)) {
    problem.options = Options::kAny;
  } else if (compiled_specialization<Op>(0, Detail::kFine).matches(features)) {
    problem.options = Options::kFewest;
  }
  problem.uncommon = !is_specialized<Op>(features, Detail::kCoarse);
  if constexpr (Op::kOutputs > 0) {
    problem.dense_outputs = count_dense_outputs(rows, Op::kResult, Op::kOutputs);
    problem.result_across = runs_across(rows, Op::kResult);
    problem.transposable = problem.across && can_transpose(rows, Op::kStreamedInputs, Op::kResult);
  }
  problem.heavy = Op::kHeavy;
  if constexpr (std::is_same_v<Op, ServingNorm>) {
    problem.quantizes = rows.features.has(Op::kScale);
    problem.grouped = rows.features.has(Op::kScalePerGroup);
    problem.streams += rows.features.has(Op::kGate) ? 1 : 0;
    problem.gate_across = rows.features.has(Op::kGate) && runs_across(rows, Op::kGate);
  }
  return problem;
}

#endif

template <class Op>
void run_on_cuda(const Op& op, c10::Device device) {
#ifdef FN_WITH_CUDA
  if constexpr (std::is_same_v<Op, GeneralLogProb>) {
    if (LogProb::kSpecializations[0].matches(op.rows.features))
      return run_on_cuda<LogProb>(op, device);
  }
  const RowProblem problem = problem_of<Op>(op.rows);
  PlanControl& control = plan_control();
  PlanRequest request = control.request;
  if constexpr (Op::kOutputs > 0) {
    if (transposes_first(problem, request)) {
      Op moved = op;
      move_to_outputs(moved.rows, Op::kStreamedInputs, Op::kResult, device);
      return run_on_cuda(moved, device);
    }
    // Only the softmaxes: a norm allocates nothing but its outputs.
    if (std::is_base_of_v<Softmax, Op> && transposes_last(problem, request) &&
        TransposedResult::serves(op.rows, Op::kResult)) {
      Op redirected = op;
      const TransposedResult result(redirected.rows, Op::kResult, device);
      run_on_cuda(redirected, device);
      return result.deliver();
    }
  }
  if constexpr (kMinor<Op>) {
    request.access = Access::kMixed;
    request.across = 0;
  }
  with_fitting_clusters([&] {
    const CurrentStream stream(device);
    const RowPlan& plan = control.last.emplace(plan_rows(problem, stream.facts(), request));
    Op launched = op;
    // The other Ios read each operand's dtype, and may so use a specialisation.
    launched.rows.features.set(kWideParameters,
                               problem.wide_parameters && plan.access < Access::kMixed);
    cuda::launch_rows(cuda::row_kernel_for<Op>(plan, launched.rows), plan, &launched, op.rows.count,
                      stream);
  });
#endif
}

}  // namespace

template <class Op>
void execute(Op& op, std::span<const int64_t> shape, const Operands& operands, c10::Device device) {
  const RowBatches batches(shape, operands);
  for (int64_t batch = 0; batch < batches.size(); ++batch) {
    batches.describe(batch, op.rows);
    device.is_cpu() ? run_on_cpu(op) : run_on_cuda(op, device);
  }
}

template void execute(Softmax&, std::span<const int64_t>, const Operands&, c10::Device);
template void execute(CappedSoftmax&, std::span<const int64_t>, const Operands&, c10::Device);
template void execute(GeneralLogProb&, std::span<const int64_t>, const Operands&, c10::Device);
template void execute(Rotate&, std::span<const int64_t>, const Operands&, c10::Device);
template void execute(ServingNorm&, std::span<const int64_t>, const Operands&, c10::Device);
template void execute(Norm&, std::span<const int64_t>, const Operands&, c10::Device);

// Allocated on a thread's first call. Pages that it never needs are never touched.
std::byte* cpu::thread_cache() {
  struct alignas(64) Cache {
    std::byte bytes[kCacheBytes];
  };
  thread_local const std::unique_ptr<Cache> cache(new Cache);
  return cache->bytes;
}

std::string_view cpu_instruction_set() {
#ifdef FN_WITH_AVX
  // PyTorch's own choice, so ATEN_CPU_CAPABILITY applies.
  static const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512" || capability == "AVX2") return capability;
#endif
  return "DEFAULT";
}

PlanControl& plan_control() {
  thread_local PlanControl control;
  return control;
}

}  // namespace fused_norm
