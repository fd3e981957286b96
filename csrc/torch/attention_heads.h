// QK-norm and RoPE of each attention head: in a GEMM's epilogue, in one pass of their own, or else
// in two row kernels.
#pragma once

#include "gemm/attention_heads.h"
#include "torch/checks.h"
#include "torch/linear.h"
#include "torch/norm.h"

namespace fused_norm {

// For the result of weight number `index`, which has this `shape`.
void check_heads(const NormLinearCall& call, size_t index, c10::SymIntArrayRef shape,
                 const Checks& checks);

// The heads' size if LinearHeads can finish all of the call's, and otherwise 0.
int head_size_for_epilogue(const NormLinearCall& call);

// `copies` keeps alive what the description points to.
AttentionHeads describe_for_epilogue(const NormLinearCall& call, Tensors& copies);

// In place, for all of the call's results.
void finish_heads(const NormLinearCall& call, std::span<const at::Tensor> results);

// Whether it could run a norm with `rotary` as one pass, and has.
bool try_norm_of_heads(const NormCall& call, const at::Tensor& result);

}  // namespace fused_norm
