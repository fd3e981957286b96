#include "torch/log_prob.h"

#include <ATen/ops/tensor.h>

#include "core/arithmetic.h"
#include "core/device.h"
#include "torch/fused_head.h"

namespace fused_norm {
namespace {

// Gathering a token's row costs about as much as multiplying it by this many of the head's.
constexpr int64_t kGatherColumns = 512;
constexpr int64_t kGatheredBytes = 16 << 20;

// The tokens that are not ignored. It waits for the GPU to check their targets: an assertion on the
// device would end the process's CUDA context.
std::vector<int64_t> scored_tokens(const LogProbCall& call, const at::Tensor& targets,
                                   const Checks& checks) {
  const at::Tensor on_host = targets.cpu();
  const int64_t vocabulary = call.vocabulary.value_or(call.weight.size(0));
  std::vector<int64_t> scored;
  int64_t token = -1;
  for (const int64_t target : std::span(on_host.const_data_ptr<int64_t>(), on_host.numel())) {
    ++token;
    if (target == call.ignore_index) continue;
    if (target < 0 || target >= vocabulary) {
      checks.fail("target holds ", target, "; it must hold indices from 0 to ", vocabulary - 1,
                  ", or ignore_index, ", call.ignore_index);
    }
    scored.push_back(token);
  }
  return scored;
}

LogProbMerge merge_into(const Tensors& outputs, const LogProbCall& call,
                        const at::Tensor& columns) {
  const auto output = [&](size_t index) { return outputs[index].mutable_data_ptr<float>(); };
  return {.targets = columns.const_data_ptr<int64_t>(),
          .log_probs = output(0),
          .entropies = call.return_entropy ? output(1) : nullptr,
          .log_sum_exps = call.vocabulary ? output(outputs.size() - 1) : nullptr,
          .tokens = columns.size(0),
          .vocabulary = call.weight.size(0),
          .ignore_index = call.ignore_index - call.first_index};
}

void score(const LogProbCall& call, const Tokens& tokens, const at::Tensor& columns,
           const Tensors& outputs) {
  with_fitting_clusters([&] { reduce_logits(call, tokens, merge_into(outputs, call, columns)); });
}

// The other tokens get zeros.
void score_only(const std::vector<int64_t>& scored, const LogProbCall& call, const Tokens& tokens,
                const at::Tensor& columns, const Tensors& outputs) {
  for (const at::Tensor& output : outputs) output.zero_();
  if (scored.empty()) return;
  const at::Tensor all = at::tensor(scored).to(columns.device());
  const int64_t row_bytes = std::max<int64_t>(tokens.rows.size(1) * tokens.rows.element_size(), 1);
  const int64_t most = std::max(kTokensPerBlock, kGatheredBytes / row_bytes);
  for (const at::Tensor& indices : all.chunk(ceil_div(all.size(0), most))) {
    Tensors results;
    while (results.size() < outputs.size())
      results.push_back(new_output(indices.sym_sizes(), at::kFloat, indices));
    score(call, tokens.index_select(indices), columns.index_select(0, indices), results);
    for (size_t i = 0; i < outputs.size(); ++i)
      outputs[i].view(-1).index_copy_(0, indices, results[i]);
  }
}

}  // namespace

Tensors LogProbCall::run() const {
  const Checks checks(name(), {"input", input});
  const Shape shape = check(checks, false);
  checks.present({"target", target});
  checks.dense_on_device({"target", target});
  if (target.scalar_type() != at::kLong && target.scalar_type() != at::kInt) {
    checks.fail("target has dtype ", dtype_name(target.scalar_type()),
                "; it must be int64 or int32");
  }
  checks.shape({"target", target}, shape, "input's shape without its last dimension");

  Tensors outputs{new_output(shape, at::kFloat, input)};
  if (return_entropy) outputs.push_back(new_output(shape, at::kFloat, input));
  if (vocabulary) outputs.push_back(new_output(shape, at::kFloat, input));
  if (input.is_meta() || target.numel() == 0) return outputs;
  check_temperatures(checks, false);
  const at::Tensor targets = target.to(at::kLong).contiguous().view(-1);
  const at::Tensor columns = first_index == 0 ? targets : targets.sub(first_index);
  // A graph can neither wait nor throw. There a bad target gives NaN, and only our own GEMM can
  // skip tokens, whose number the host does not know.
  const bool captured = is_capturing(targets.device());
  const auto scored = captured ? std::vector<int64_t>() : scored_tokens(*this, targets, checks);
  const int64_t ignored = targets.size(0) - std::ssize(scored);
  const bool skips =
      !return_entropy && ignored * weight.size(0) > std::ssize(scored) * kGatherColumns;
  if (score_in_gemm(*this, merge_into(outputs, *this, columns), skips)) return outputs;
  const Tokens tokens = Tokens::of(*this, false);
  if (skips && !captured) {
    score_only(scored, *this, tokens, columns, outputs);
  } else {
    score(*this, tokens, columns, outputs);
  }
  return outputs;
}

}  // namespace fused_norm
