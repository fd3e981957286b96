#include "torch/head.h"

#ifdef FN_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "torch/execute.h"
#include "torch/gemm.h"

namespace fused_norm {
namespace {

constexpr int64_t kPartialFloats = sizeof(Partial) / sizeof(float);

double least_temperature(bool may_be_greedy) {
  return may_be_greedy ? 0 : HeadCall::kLeastTemperature;
}

void check_temperature(const char* verb, double value, bool may_be_greedy, const Checks& checks) {
  if (value >= least_temperature(may_be_greedy) && value <= FLT_MAX) return;
  checks.fail("temperature ", verb, value, "; it must be finite in float32, and ",
              may_be_greedy ? "zero or positive" : "positive (at least 2^-60)");
}

void merge_partials(LogProbMerge merge, const at::Tensor& partials) {
  merge.partials = static_cast<const Partial*>(partials.const_data_ptr());
  merge.slices = partials.size(0);
  run_merge(merge, partials.device());
}

// `op` has what is the same for every slice of the vocabulary.
void pass_through_workspace(const GemmOperands& job, int64_t budget, const at::Tensor& factors,
                            bool rounds, const GeneralLogProb& op, TakeLogits take) {
  const auto& [a, b, options, outputs] = job;
  const at::ScalarType dtype = logits_dtype(job);
  const int64_t tokens = a.size(0);
  const int64_t per_column =
      (tokens + (widens_operands(job) ? a.size(1) : 0)) * c10::elementSize(dtype);
  const int64_t columns =
      std::max<int64_t>(budget / per_column / kColumnsPerGroup, 1) * kColumnsPerGroup;
  const int64_t slices = ceil_div(b.size(1), columns);
  const at::Tensor partials =
      slices > 1 ? new_output({slices, tokens, kPartialFloats}, at::kFloat, a) : at::Tensor();
  const at::Tensor bias =
      options.bias.defined() ? options.bias.to(dtype).contiguous() : options.bias;
  // The kernel reads a target through the address of its first word.
  const std::array<int64_t, 2> target_sizes{tokens, 1};
  const std::array<int64_t, 2> target_strides{2, 1};

  for (int64_t first = 0; first < b.size(1); first += columns) {
    const int64_t count = std::min(columns, b.size(1) - first);
    const int64_t padded = take ? ceil_div(count, kColumnsPerGroup) * kColumnsPerGroup : count;
    const at::Tensor workspace = new_workspace({tokens, padded}, job);
    const at::Tensor logits = padded == count ? workspace : workspace.narrow(1, 0, count);
    multiply_into(logits, {a, b.narrow(1, first, count), options});
    at::Tensor slice_bias = bias.defined() ? bias.narrow(0, first, count) : bias;
    if (rounds) {
      if (bias.defined()) logits.add_(std::exchange(slice_bias, {}));
      logits.copy_(logits.to(a.scalar_type()));
    }
    const at::Tensor slice_partials = slices > 1 ? partials.select(0, first / columns) : partials;
    Operands operands;
    operands[LogProb::kLogits] = view_of(logits);
    operands[LogProb::kBias] = view_of(slice_bias);
    operands[LogProb::kPartial] = view_of(slice_partials);
    operands[LogProb::kFactor] = view_of(factors);
    if (op.merge.targets != nullptr) {
      auto* const targets = reinterpret_cast<std::byte*>(const_cast<int64_t*>(op.merge.targets));
      operands[LogProb::kTarget] = {targets, DType::kFloat32, target_sizes, target_strides};
    }
    GeneralLogProb slice = op;
    slice.first_column = first;
    execute(slice, operands[LogProb::kLogits].sizes, operands, a.device());
    if (padded > count) workspace.narrow(1, count, padded - count).fill_(kMinusInfinity);
    if (take) take(workspace, first);
  }
  if (slices > 1) merge_partials(op.merge, partials);
}

}  // namespace

HeadCall::Shape HeadCall::check(const Checks& checks, bool may_be_greedy) const {
  checks.present({"weight", weight});
  checks.floating({"input", input});
  checks.floating({"weight", weight});
  checks.floating({"bias", bias});
  checks.floating({"temperature", temperatures});
  checks.finite("scale", scale);
  check_softcap(softcap, checks);
  check_temperature("is ", temperature, may_be_greedy, checks);
  if (temperatures.defined() && temperature != 1)
    checks.fail("temperature is given both as a number and as a tensor");
  checks.finite(softcap ? "softcap / temperature" : "scale / temperature",
                softcap.value_or(scale) * shared_factor());

  Shape shape(input.sym_sizes());
  if (shape.empty()) checks.fail("input has shape []; it must be [..., hidden]");
  const c10::SymIntArrayRef sizes = weight.sym_sizes();
  if (sizes.size() != 2 || !same_shape(sizes[1], shape.back()) ||
      TORCH_GUARD_OR_FALSE(sizes[0].sym_eq(0))) {
    checks.fail("weight has shape ", sizes, "; it must be [vocabulary, ", shape.back(),
                "], with a vocabulary of 1 or more");
  }
  checks.shape({"bias", bias}, sizes.slice(0, 1), "the vocabulary's size");
  shape.pop_back();
  checks.broadcasts({"temperature", temperatures}, shape,
                    "input's shape without its last dimension");
  checks.allocatable(shape, at::kLong);
  return shape;
}

void HeadCall::check_temperatures(const Checks& checks, bool may_be_greedy) const {
  if (!temperatures.defined() || is_capturing(temperatures.device())) return;
  const at::Tensor on_host = temperatures.cpu().to(at::kDouble).contiguous();
  for (const double value : std::span(on_host.const_data_ptr<double>(), on_host.numel()))
    check_temperature("holds ", value, may_be_greedy, checks);
}

at::Tensor HeadCall::rows() const {
  return input.dim() == 2 ? input : input.unsqueeze(0).flatten(0, -2);
}

LogProbMerge narrowed(LogProbMerge merge, int64_t first, int64_t count) {
  if (merge.targets != nullptr) merge.targets += first;
  for (float** results : {&merge.log_probs, &merge.entropies, &merge.log_sum_exps}) {
    if (*results != nullptr) *results += first;
  }
  merge.tokens = count;
  return merge;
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

Tokens Tokens::of(const HeadCall& call, bool may_be_greedy) {
  Tokens tokens{call.rows()};
  if (call.temperatures.defined()) {
    const at::Tensor given = call.temperatures.to(at::kFloat);
    const at::Tensor valid =
        given.ge(least_temperature(may_be_greedy)).logical_and_(given.le(FLT_MAX));
    tokens.factors = given.clamp_min(HeadCall::kLeastTemperature)
                         .reciprocal_()
                         .where(valid, NAN)
                         .expand(call.input.sizes().slice(0, call.input.dim() - 1))
                         .reshape({tokens.size(), 1});
  } else if (call.temperature < HeadCall::kLeastTemperature) {
    tokens.factors =
        call.input.new_full({tokens.size(), 1}, 1 / HeadCall::kLeastTemperature, at::kFloat);
  }
  return tokens;
}

Tokens Tokens::narrow(int64_t first, int64_t count) const {
  if (count == size()) return *this;
  return {rows.narrow(0, first, count),
          factors.defined() ? factors.narrow(0, first, count) : factors};
}

Tokens Tokens::index_select(const at::Tensor& indices) const {
  return {rows.index_select(0, indices),
          factors.defined() ? factors.index_select(0, indices) : factors};
}

void reduce_logits(const HeadCall& call, const Tokens& tokens, LogProbMerge merge,
                   TakeLogits take) {
  merge.vocabulary = call.weight.size(0);
  GemmOperands job{tokens.rows,
                   call.weight.t(),
                   {.scale = call.softcap ? call.scale : call.scale * call.shared_factor(),
                    .bias = call.bias,
                    .softcap = call.softcap}};
  GeneralLogProb op;
  op.scale = Constant(job.options.scale);
  if (call.softcap) op.cap = SoftCap(*call.softcap, call.shared_factor());
  op.rows.features.set(LogProb::kCaps, call.softcap.has_value());
  op.rows.features.set(LogProb::kEntropy, merge.entropies != nullptr);
  const bool bare =
      job.options.scale == 1 && !call.bias.defined() && !call.softcap && !tokens.factors.defined();
  op.rows.features.set(LogProb::kKeepsLogits, take && !bare);

  const GemmPlan plan = plan_for({.log_prob = true}, job.a.device());
  // A small vocabulary leaves room in the workspace for more than a block of tokens.
  const int64_t padded = ceil_div(merge.vocabulary, kColumnsPerGroup) * kColumnsPerGroup;
  const int64_t copied = runs_in_panels(job) || widens_operands(job) ? job.a.size(1) : 0;
  const int64_t per_row = (padded + copied) * c10::elementSize(logits_dtype(job));
  const int64_t most = std::max(kTokensPerBlock, plan.workspace_bytes / per_row);
  const int64_t step = even_piece(tokens.size(), most);
  for (int64_t first = 0; first < tokens.size(); first += step) {
    const Tokens some = tokens.narrow(first, std::min(step, tokens.size() - first));
    job.a = some.rows;
    op.merge = narrowed(merge, first, some.size());
    pass_through_workspace(job, plan.workspace_bytes, some.factors, call.round_logits, op, take);
  }
}

at::Tensor group_log_sums(const at::Tensor& logits) {
  const at::Tensor groups = logits.view({-1, kColumnsPerGroup});
  const at::Tensor log_sums = new_output({groups.size(0)}, at::kFloat, logits);
  Operands operands;
  operands[LogProb::kLogits] = view_of(groups);
  GeneralLogProb op;
  op.scale = Constant(1);
  op.merge.log_sum_exps = log_sums.mutable_data_ptr<float>();
  execute(op, operands[LogProb::kLogits].sizes, operands, logits.device());
  return log_sums.view({logits.size(0), -1});
}

}  // namespace fused_norm
