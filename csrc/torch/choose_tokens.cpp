#include "torch/choose_tokens.h"

#include <ATen/ops/cat.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "core/device.h"
#include "torch/best_logits.h"
#include "torch/fused_head.h"

namespace fused_norm {
namespace {

// Some tokens' choices.
struct Choices {
  at::Tensor logits;  // [tokens, choices]
  at::Tensor indices;
  at::Tensor log_sum;  // [tokens, 1], over the vocabulary
};

void check_k(const char* name, int64_t k, const HeadCall& call, const Checks& checks) {
  const c10::SymInt vocabulary = call.weight.sym_size(0);
  if (k >= 1 && vocabulary.sym_ge(k).expect_true(__FILE__, __LINE__)) return;
  checks.fail(name, " is ", k, "; it must be from 1 to the vocabulary's size, ", vocabulary);
}

// Returns the log-sum-exps.
at::Tensor scan_logits(const HeadCall& call, const Tokens& tokens, TakeLogits take) {
  const at::Tensor log_sum = new_output({tokens.size(), 1}, at::kFloat, tokens.rows);
  reduce_logits(call, tokens, {.log_sum_exps = log_sum.mutable_data_ptr<float>()}, take);
  return log_sum.nan_to_num_(NAN, NAN, kMinusInfinity);  // a row with +inf has no softmax
}

Choices choose_best(const HeadCall& call, const Tokens& tokens, int64_t k) {
  BestLogits best{k};
  const at::Tensor log_sum = scan_logits(
      call, tokens, [&](const at::Tensor& logits, int64_t first) { best.take(logits, first); });
  return {best.values, best.indices, log_sum};
}

// For each row, the first column at which the softmax's running sum passes the row's `uniform`.
// That is column 0 in a row of NaN, and with a `uniform` of 0 the first that has any weight.
at::Tensor draw(const at::Tensor& logits, const at::Tensor& uniform) {
  const at::Tensor sums = logits.softmax(1, at::kDouble).cumsum_(1);
  return sums.lt(sums.slice(1, -1))
      .logical_and_(sums.le(sums.slice(1, -1).mul(uniform)))
      .sum(1, /*keepdim=*/true);
}

Choices one_of(const Choices& choices, const at::Tensor& column) {
  return {choices.logits.gather(1, column), choices.indices.gather(1, column), choices.log_sum};
}

// A token's probability is that of its slice, times that of its group within the slice, times its
// own within the group. Each slice draws a candidate. They may share random numbers, as only one of
// them is used. The first of `uniforms` is left for the choice between processes, or among top_k.
Choices choose_at_random(const HeadCall& call, const Tokens& tokens, const at::Tensor& uniforms) {
  const auto uniform = [&](int64_t level) { return uniforms.narrow(1, level, 1); };
  std::vector<at::Tensor> weights, values, indices;
  const at::Tensor log_sum =
      scan_logits(call, tokens, [&](const at::Tensor& logits, int64_t first) {
        const at::Tensor log_sums = group_log_sums(logits);
        const at::Tensor group = draw(log_sums, uniform(2));
        const at::Tensor members =
            logits.unflatten(1, {-1, kColumnsPerGroup})
                .gather(1, group.unsqueeze(-1).expand({-1, 1, kColumnsPerGroup}))
                .squeeze(1);
        const at::Tensor member = draw(members, uniform(3));
        weights.push_back(log_sums);
        values.push_back(members.gather(1, member));
        indices.push_back(member.add(group, kColumnsPerGroup).add_(first));
      });
  if (weights.size() == 1) return {values[0], indices[0], log_sum};
  for (at::Tensor& weight : weights) weight = weight.to(at::kDouble).logsumexp(1, /*keepdim=*/true);
  return one_of({at::cat(values, 1), at::cat(indices, 1), log_sum},
                draw(at::cat(weights, 1), uniform(1)));
}

// Fills `outputs`, which are scores, indices and, if `partial`, log-sum-exps. `choose` takes a
// block of tokens, and the number of its first.
template <class Choose>
void choose_in_blocks(const Tokens& tokens, bool partial, const Tensors& outputs, Choose choose) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const int64_t step = even_piece(tokens.size(), kTokensPerBlock);
  for (int64_t first = 0; first < tokens.size(); first += step) {
    const Tokens some = tokens.narrow(first, std::min(step, tokens.size() - first));
    Choices choices;
    with_fitting_clusters([&] { choices = choose(some, first); });
    const auto part = [&](size_t output) {
      return outputs[output].view({tokens.size(), -1}).narrow(0, first, some.size());
    };
    // In float32 first, as the log-sum-exp is, so that no log-probability is above 0.
    part(0).copy_(choices.logits);
    part(1).copy_(choices.indices);
    partial ? part(2).copy_(choices.log_sum) : part(0).sub_(choices.log_sum);
  }
}

Tensors new_choices(const HeadCall& call, HeadCall::Shape shape, std::optional<int64_t> k,
                    bool partial) {
  const at::Tensor log_sums = partial ? new_output(shape, at::kFloat, call.input) : at::Tensor();
  if (k) shape.push_back(*k);
  Tensors outputs{new_output(shape, at::kFloat, call.input),
                  new_output(shape, at::kLong, call.input)};
  if (partial) outputs.push_back(log_sums);
  return outputs;
}

}  // namespace

Tensors TopKCall::run() const {
  const Checks checks(name(), {"input", input});
  const Shape shape = check(checks, false);
  check_k("k", k, *this, checks);
  const Tensors outputs = new_choices(*this, shape, k, partial);
  if (input.is_meta() || outputs[0].numel() == 0) return outputs;
  check_temperatures(checks, false);
  if (choose_in_gemm(*this, {k}, outputs)) return outputs;
  choose_in_blocks(Tokens::of(*this, false), partial, outputs,
                   [&](const Tokens& some, int64_t) { return choose_best(*this, some, k); });
  return outputs;
}

Tensors SampleCall::run() const {
  const Checks checks(name(), {"input", input});
  const Shape shape = check(checks, true);
  if (top_k) check_k("top_k", *top_k, *this, checks);
  Shape draws = shape;
  draws.push_back(kDraws);
  checks.present({"randomness", randomness});
  checks.dense_on_device({"randomness", randomness});
  checks.shape({"randomness", randomness}, draws, "some numbers for each token");

  Tensors outputs = new_choices(*this, shape, partial ? top_k : std::nullopt, partial);
  const TokenChoice choice{top_k, partial && top_k ? at::Tensor() : randomness, true};
  if (!input.is_meta() && outputs[0].numel() > 0 && !choose_in_gemm(*this, choice, outputs)) {
    if (input.is_cpu()) check_temperatures(checks, true);  // on CUDA, a bad one gives NaN
    const Tokens tokens = Tokens::of(*this, true);
    const at::Tensor uniforms =
        randomness.reshape({-1, kDraws}).to(at::kDouble).mul(std::ldexp(1.0, -kRandomBits));
    // Greedy tokens have no weight left but at their largest logits, and take the first of these.
    const at::Tensor greedy =
        tokens.factors.defined() ? tokens.factors.eq(1 / kLeastTemperature) : at::Tensor();
    if (greedy.defined()) uniforms.masked_fill_(greedy, 0);
    choose_in_blocks(tokens, partial, outputs, [&](const Tokens& some, int64_t first) {
      const at::Tensor own = uniforms.narrow(0, first, some.size());
      if (!top_k) return choose_at_random(*this, some, own);
      const Choices best = choose_best(*this, some, *top_k);
      return partial ? best : one_of(best, draw(best.logits, own.narrow(1, 0, 1)));
    });
    if (greedy.defined() && !partial) {
      const at::Tensor log_probs = outputs[0].view({-1, 1});
      log_probs.sub_(log_probs.mul(greedy));  // 0, unless it is NaN
    }
  }
  std::swap(outputs[0], outputs[1]);
  return outputs;
}

}  // namespace fused_norm
