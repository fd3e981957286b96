// Errors of the CUDA runtime and driver, and the driver's functions.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace fused_norm::cuda {

// These throw unless `status` is success.
void check(cudaError_t status);
void check(CUresult status);

// As CUDA 12.4 declares it. Looking it up lets the extension load on a machine without a driver.
void* driver_function(const char* name);

#define FN_DRIVER(name)                                                                  \
  [] {                                                                                   \
    static auto* const function =                                                        \
        reinterpret_cast<decltype(&(name))>(::fused_norm::cuda::driver_function(#name)); \
    return function;                                                                     \
  }()

}  // namespace fused_norm::cuda
