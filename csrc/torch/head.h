// What the operators on a language model's head share: their arguments, and one pass over logits
// that are never all in memory.
#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>

#include "gemm/head.h"
#include "torch/arguments.h"
#include "torch/checks.h"
#include "torch/outputs.h"

namespace fused_norm {

// Logits are cap(scale * (input @ weight.T + bias)) / temperature.
struct HeadCall {
  using Shape = c10::SmallVector<c10::SymInt, 4>;
  static constexpr double kLeastTemperature = Head::kLeastTemperature;

  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias;
  double scale = 1;
  std::optional<double> softcap;
  double temperature = 1;
  at::Tensor temperatures;  // one for each token, in its place
  // For the compiler's rewrites: input @ weight.T + bias is rounded to input's dtype, as in a
  // graph.
  bool round_logits = false;

  static void for_each_option(auto& call, auto&& visit) {
    visit({"softcap"}, call.softcap);
    visit({"temperature"}, call.temperature);
    visit({.name = "temperatures", .label = "temperature"}, call.temperatures);
  }

  // Returns the shape of the tokens: input's, without its last dimension.
  Shape check(const Checks& checks, bool may_be_greedy) const;
  // Reads the tensor of temperatures, for which it waits unless a graph is being captured.
  void check_temperatures(const Checks& checks, bool may_be_greedy) const;

  // `input` as [tokens, hidden].
  at::Tensor rows() const;
  // What one temperature multiplies all logits by.
  double shared_factor() const { return temperature < kLeastTemperature ? 1 : 1 / temperature; }
};

// The tokens from `first` on.
LogProbMerge narrowed(LogProbMerge merge, int64_t first, int64_t count);

bool is_capturing(c10::Device device);

// Some of a call's tokens.
struct Tokens {
  // All of them. An invalid temperature gives a factor of NaN.
  static Tokens of(const HeadCall& call, bool may_be_greedy);

  int64_t size() const { return rows.size(0); }
  Tokens narrow(int64_t first, int64_t count) const;
  Tokens index_select(const at::Tensor& indices) const;

  at::Tensor rows;     // [tokens, hidden]
  at::Tensor factors;  // [tokens, 1]: 1 / temperature in float32; undefined if one serves all
};

// Enough tokens for a GEMM at full speed.
inline constexpr int64_t kTokensPerBlock = 1024;
inline constexpr int64_t kColumnsPerGroup = 256;

// Takes the logits [tokens, columns] of the vocabulary from `first_column` on. The columns are
// whole groups, filled up with -inf.
using TakeLogits = c10::function_ref<void(const at::Tensor& logits, int64_t first_column)>;

// Through the workspace. Writes what `merge` has pointers for. With `take`, there are no targets
// and at most kTokensPerBlock tokens.
void reduce_logits(const HeadCall& call, const Tokens& tokens, LogProbMerge merge,
                   TakeLogits take = nullptr);

// The log-sum-exp of each group of what a TakeLogits is given.
at::Tensor group_log_sums(const at::Tensor& logits);

}  // namespace fused_norm
