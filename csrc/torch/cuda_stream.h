// PyTorch's current stream, as the launchers take it. For builds with CUDA alone.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "cuda/stream.h"

namespace fused_norm {

// Keeps `device` current while it lives.
class CurrentStream : private c10::cuda::CUDAGuard, public cuda::Stream {
 public:
  explicit CurrentStream(c10::Device device)
      : CUDAGuard(device), Stream(c10::cuda::getCurrentCUDAStream().stream()) {}
};

}  // namespace fused_norm
