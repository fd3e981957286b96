// QK-norm and RoPE of each attention head in the result of a call's weight number `index`.
#pragma once

#include "torch/checks.h"
#include "torch/linear.h"

namespace fused_norm {

// `shape` is the result's.
void check_heads(const NormLinearCall& call, size_t index, c10::SymIntArrayRef shape,
                 const Checks& checks);

// In place.
void finish_heads(const NormLinearCall& call, size_t index, const at::Tensor& result);

}  // namespace fused_norm
