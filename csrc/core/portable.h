// Annotations for code that both the host compiler and nvcc compile.
#pragma once

#ifdef __CUDACC__
#define FN_HOST_DEVICE __host__ __device__ __forceinline__
// Row arithmetic: device code under nvcc, host code in the CPU kernels.
#define FN_KERNEL __device__ __forceinline__
#else
#define FN_HOST_DEVICE inline __attribute__((always_inline))
#define FN_KERNEL inline __attribute__((always_inline))
#endif
