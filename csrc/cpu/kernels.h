// The CPU row kernel. kernels.cpp is compiled once for each of these namespaces.
#pragma once

#include <cstdint>

#include "plan/row_plan.h"

#define FN_DECLARE_CPU_KERNELS(instruction_set)                             \
  namespace fused_norm::cpu::instruction_set {                              \
  template <class Op>                                                       \
  void run_rows(const Op& op, Access access, uint32_t begin, uint32_t end); \
  }

FN_DECLARE_CPU_KERNELS(DEFAULT)
FN_DECLARE_CPU_KERNELS(AVX2)
FN_DECLARE_CPU_KERNELS(AVX512)
