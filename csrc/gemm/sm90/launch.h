// Launches the GEMM kernels. Nothing here synchronises or allocates.
#pragma once

#include "cuda/stream.h"
#include "gemm/attention_heads.h"
#include "gemm/gemm.h"
#include "gemm/head.h"
#include "gemm/linear.h"
#include "gemm/plan/gemm_plan.h"

namespace fused_norm::cuda {

void launch_gemm(const Gemm& gemm, const GemmPlan& plan, const Stream& stream);

void launch_linear(const Linear& linear, const SumNorm& norm, const AttentionHeads& heads,
                   const GemmPlan& plan, const Stream& stream);

void launch_attention_heads(const AttentionHeads& heads, int layers, const Stream& stream);

void launch_rescale_pass(const RescalePass& pass, DType dtype, const Stream& stream);

// A head's kernels, in their order. Its `a` runs along k.
void launch_gather(const TokenGather& gather, const Stream& stream);
void launch_clear_bounds(const Head& head, const Stream& stream);
void launch_head(const Gemm& gemm, const Head& head, const GemmPlan& plan, const Stream& stream);
void launch_merge(const LogProbMerge& merge, const LiveTokens* live, const Stream& stream);
void launch_choice(const Head& head, const Stream& stream);

}  // namespace fused_norm::cuda
