#include "torch/log_prob.h"

#ifdef FN_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "torch/execute.h"
#include "torch/gemm.h"

namespace fused_norm {
namespace {

// Enough rows for a GEMM at full speed; a small vocabulary leaves room for more.
constexpr int64_t kWorkspaceRows = 1024;
constexpr int64_t kWorkspaceColumns = 256;  // a slice is a multiple of this
// Bounds the partials of the fused kernel to a few megabytes.
constexpr int64_t kFusedRows = 1 << 18;

void check_shapes(const LogProbCall& call, const Checks& checks) {
  const c10::SymIntArrayRef shape = call.input.sym_sizes();
  if (shape.empty()) checks.fail("input has shape []; it must be [..., hidden]");
  const c10::SymIntArrayRef weight = call.weight.sym_sizes();
  if (weight.size() != 2 || !same_shape(weight[1], shape.back()) ||
      TORCH_GUARD_OR_FALSE(weight[0].sym_eq(0))) {
    checks.fail("weight has shape ", weight, "; it must be [vocabulary, ", shape.back(),
                "], with a vocabulary of 1 or more");
  }
  checks.shape({"bias", call.bias}, weight.slice(0, 1), "the vocabulary's size");
  checks.shape({"target", call.target}, shape.slice(0, shape.size() - 1),
               "input's shape without its last dimension");
}

bool is_capturing(c10::Device device) {
#ifdef FN_WITH_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }
#endif
  return false;
}

// Waits for the GPU: an assertion on the device would end the process's CUDA context. A graph
// cannot wait or throw, so there a bad target gives NaN.
void check_targets(const LogProbCall& call, const at::Tensor& targets, const Checks& checks) {
  if (is_capturing(targets.device())) return;
  const at::Tensor on_host = targets.cpu();
  const int64_t vocabulary = call.vocabulary.value_or(call.weight.size(0));
  for (const int64_t target : std::span(on_host.const_data_ptr<int64_t>(), on_host.numel())) {
    if ((target < 0 || target >= vocabulary) && target != call.ignore_index) {
      checks.fail("target holds ", target, "; it must hold indices from 0 to ", vocabulary - 1,
                  ", or ignore_index, ", call.ignore_index);
    }
  }
}

at::Tensor new_partials(int64_t slices, const at::Tensor& targets) {
  return new_output({slices, targets.size(0), int64_t{sizeof(Partial) / sizeof(float)}}, at::kFloat,
                    targets);
}

void merge_partials(LogProbMerge merge, const at::Tensor& partials) {
  merge.partials = static_cast<const Partial*>(partials.const_data_ptr());
  merge.slices = partials.size(0);
  run_merge(merge, partials.device());
}

void reduce_in_kernel(const GemmOperands& job, const GemmPlan& plan, const at::Tensor& targets,
                      const LogProbMerge& merge) {
  const at::Tensor partials = new_partials(plan.slices, targets);
  Gemm gemm;
  gemm.bias_scale = static_cast<float>(job.options.scale);
  gemm.entropy = merge.entropies != nullptr;
  gemm.targets = merge.targets;
  gemm.partials = static_cast<Partial*>(partials.mutable_data_ptr());
  run_fused(job, plan, gemm);
  merge_partials(merge, partials);
}

void pass_through_workspace(const GemmOperands& job, int64_t budget, const at::Tensor& targets,
                            const LogProbMerge& merge) {
  const auto& [a, b, options, outputs] = job;
  const at::ScalarType dtype = logits_dtype(job);
  const int64_t per_column =
      (a.size(0) + (widens_operands(job) ? a.size(1) : 0)) * c10::elementSize(dtype);
  const int64_t columns =
      std::max<int64_t>(budget / per_column / kWorkspaceColumns, 1) * kWorkspaceColumns;
  const int64_t slices = ceil_div(b.size(1), columns);
  const at::Tensor partials = slices > 1 ? new_partials(slices, targets) : at::Tensor();
  const at::Tensor bias =
      options.bias.defined() ? options.bias.to(dtype).contiguous() : options.bias;
  // The kernel reads a target through the address of this view.
  const at::Tensor target_words = targets.view(at::kFloat).view({-1, 2});

  for (int64_t first = 0; first < b.size(1); first += columns) {
    const int64_t count = std::min(columns, b.size(1) - first);
    const at::Tensor logits = new_workspace({a.size(0), count}, job);
    multiply_into(logits, {a, b.narrow(1, first, count), options});
    const at::Tensor slice_bias = bias.defined() ? bias.narrow(0, first, count) : bias;
    const at::Tensor slice_partials = slices > 1 ? partials.select(0, first / columns) : partials;
    Operands operands;
    operands[LogProb::kLogits] = view_of(logits);
    operands[LogProb::kBias] = view_of(slice_bias);
    operands[LogProb::kTarget] = view_of(target_words);
    operands[LogProb::kPartial] = view_of(slice_partials);
    LogProb op;
    op.scale = Constant(options.scale);
    op.first_column = first;
    op.merge = merge;
    op.rows.features.set(LogProb::kEntropy, merge.entropies != nullptr);
    execute(op, operands[LogProb::kLogits].sizes, operands, a.device());
  }
  if (slices > 1) merge_partials(merge, partials);
}

void compute(const LogProbCall& call, const at::Tensor& targets, const Tensors& outputs) {
  const int64_t tokens = targets.size(0);
  const at::Tensor rows = call.input.reshape({tokens, call.input.size(-1)});
  GemmOperands job{
      rows.narrow(0, 0, std::min(tokens, kFusedRows)), call.weight.t(), {call.scale, call.bias}};
  const GemmPlan plan = plan_for(job, 1);
  const bool fused = plan.kind != GemmKind::kWorkspace;
  const int64_t padded = ceil_div(call.weight.size(0), kWorkspaceColumns) * kWorkspaceColumns;
  const int64_t copied = runs_in_panels(job) || widens_operands(job) ? rows.size(1) : 0;
  const int64_t per_row = (padded + copied) * c10::elementSize(logits_dtype(job));
  const int64_t most =
      fused ? kFusedRows : std::max(kWorkspaceRows, plan.workspace_bytes / per_row);
  const int64_t step = ceil_div(tokens, ceil_div(tokens, most));
  for (int64_t first = 0; first < tokens; first += step) {
    const int64_t count = std::min(step, tokens - first);
    job.a = rows.narrow(0, first, count);
    const at::Tensor some = targets.narrow(0, first, count);
    const auto output = [&](size_t index) {
      return outputs[index].mutable_data_ptr<float>() + first;
    };
    const LogProbMerge merge{.targets = some.const_data_ptr<int64_t>(),
                             .log_probs = output(0),
                             .entropies = call.return_entropy ? output(1) : nullptr,
                             .log_sum_exps = call.vocabulary ? output(outputs.size() - 1) : nullptr,
                             .tokens = count,
                             .vocabulary = call.weight.size(0),
                             .ignore_index = call.ignore_index - call.first_index};
    fused ? reduce_in_kernel(job, plan, some, merge)
          : pass_through_workspace(job, plan.workspace_bytes, some, merge);
  }
}

}  // namespace

Tensors LogProbCall::run() const {
  const Checks checks(name(), {"input", input});
  checks.present({"weight", weight});
  checks.present({"target", target});
  checks.floating({"input", input});
  checks.floating({"weight", weight});
  checks.floating({"bias", bias});
  checks.dense_on_device({"target", target});
  if (target.scalar_type() != at::kLong && target.scalar_type() != at::kInt) {
    checks.fail("target has dtype ", dtype_name(target.scalar_type()),
                "; it must be int64 or int32");
  }
  checks.finite("scale", scale);
  check_shapes(*this, checks);
  checks.allocatable(target.sym_sizes(), at::kLong);

  Tensors outputs{new_output(target.sym_sizes(), at::kFloat, input)};
  if (return_entropy) outputs.push_back(new_output(target.sym_sizes(), at::kFloat, input));
  if (vocabulary) outputs.push_back(new_output(target.sym_sizes(), at::kFloat, input));
  if (input.is_meta() || target.numel() == 0) return outputs;
  const at::Tensor targets = target.to(at::kLong).contiguous().view(-1);
  check_targets(*this, targets, checks);
  const at::Tensor columns = first_index == 0 ? targets : targets.sub(first_index);
  with_fitting_clusters([&] { compute(*this, columns, outputs); });
  return outputs;
}

}  // namespace fused_norm
