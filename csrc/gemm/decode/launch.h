// Launches the decode kernel. Nothing here synchronises or allocates.
#pragma once

#include "cuda/launch.h"
#include "gemm/decode.h"

namespace fused_norm::cuda {

// It takes a Decode.
const void* decode_kernel_for(const Decode& decode);
const void* decode_norm_kernel_for(const Decode& decode);

// The shared memory that a block may have, or 0 if the code that runs is older than sm_80.
int decode_shared_limit(const Stream& stream);

// For kernels that run beside each other. A multiprocessor would otherwise have to drain, to divide
// its memory anew between L1 and shared memory.
void launch_with_most_shared(const void* kernel, const LaunchShape& shape, const void* argument,
                             const Stream& stream);

// Of the input and the norm alone.
void launch_decode_norm(Decode decode, AlignedRows result, const Stream& stream);

void launch_decode(const Decode& decode, const Stream& stream);

}  // namespace fused_norm::cuda
