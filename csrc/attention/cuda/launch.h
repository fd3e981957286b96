// Launches the attention kernel. Nothing here synchronises or allocates.
#pragma once

#include "attention/attention.h"
#include "cuda/stream.h"

namespace fused_norm::cuda {

// It takes an Attention.
const void* attention_kernel_for(const Attention& attention);

// Chooses `warps` and `cluster`.
void launch_attention(Attention attention, const Stream& stream, const GemmRequest& request);

}  // namespace fused_norm::cuda
