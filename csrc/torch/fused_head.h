// The heads in the epilogues of Hopper's GEMM. Each function returns false, having done nothing, if
// the call is one for the workspace.
#pragma once

#include "torch/head.h"

namespace fused_norm {

// Writes what `merge` has pointers for. If it `skips` the ignored tokens, all their results are 0.
bool score_in_gemm(const HeadCall& call, const LogProbMerge& merge, bool skips);

struct TokenChoice {
  std::optional<int64_t> k;  // among so many of the best; without it, among all
  at::Tensor randomness;     // draws one of them
  bool may_be_greedy = false;
};

// `outputs` are the scores, the indices and, if the scores are to be logits, the log-sum-exps.
bool choose_in_gemm(const HeadCall& call, const TokenChoice& choice, const Tensors& outputs);

}  // namespace fused_norm
