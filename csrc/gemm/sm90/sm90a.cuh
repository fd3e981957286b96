// The GEMM kernels need sm_90a. For other targets they are empty, and tell the host so by allowing
// one thread.
#pragma once

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define FN_BOUNDS(threads) __launch_bounds__(threads, 1)
#else
#define FN_BOUNDS(threads) __launch_bounds__(1)
#endif
