// Annotations for code that both the host compiler and nvcc compile.
#pragma once

#ifdef __CUDACC__
#define FN_HOST_DEVICE __host__ __device__ __forceinline__
// Row arithmetic: device code under nvcc, host code in the CPU kernels.
#define FN_KERNEL __device__ __forceinline__
#else
// Not always_inline, at which GCC's `flatten` stops.
#define FN_HOST_DEVICE inline
#define FN_KERNEL inline
#endif
