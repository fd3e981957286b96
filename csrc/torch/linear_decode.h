// Runs validated linear layers that read 1 to 64 rows in the decode kernel.
#pragma once

#include "gemm/decode.h"
#include "torch/linear.h"
#include "torch/linear_fused.h"

namespace fused_norm {

bool runs_decode_kernels(c10::Device device);

bool suits_decode(const at::Tensor& input, std::span<const LinearLayer> layers);

// Not `present` if the call has no norm, or leaves it to the row kernel.
NormPrologue norm_prologue(const NormLinearCall& call);

// Returns the results.
Tensors run_decode(const FusedLinear& call, const NormPrologue& prologue, bool constant_weights);

}  // namespace fused_norm
