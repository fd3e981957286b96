// The CPU kernels. This folder's sources are compiled once per instruction set, into the namespace
// that CPU_CAPABILITY names.
//
// An inline library function that was emitted there could be chosen by the linker for callers on
// any processor. Hence `flatten`, which leaves none; .ci/run checks the objects for it.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "rows/ops/softmax.h"
#include "rows/plan/row_problem.h"

namespace fused_norm::cpu {

// About one core's L2. Rows that fit are read once and kept there; wider ones are read for each
// pass.
inline constexpr int kCacheBytes = 1 << 20;

// Narrower rows are taken several at a time, as many as fit in this part of the cache.
inline constexpr int kBlockBytes = 4 << 10;

// Rows that run across memory, and are no wider, are faster in lanes than transposed.
inline constexpr int kShortWidth = 256;

// This thread's kCacheBytes, aligned to a cache line.
std::byte* thread_cache();

// A piece of a GEMM's second operand. Packed, it is rows of kColumns words: a float each or, if
// `paired`, the bfloat16 of an even k and of the next.
struct Panel {
  static constexpr int64_t kColumns = 64;
  static constexpr int64_t kFewRows = 8;   // of the first factor, which need no packing
  static constexpr int64_t kAmxRows = 32;  // of the first factor, which AMX takes together
  static constexpr int64_t kDepth = 256;   // words; longer sums in sequence would lose accuracy

  const std::byte* data;
  DType dtype;
  bool paired;
  int64_t depth;
  int64_t columns;
  int64_t k_step;  // in bytes
  int64_t n_step;

  bool runs_along_k() const { return k_step == size_of(dtype); }
  int64_t words() const { return paired ? depth / 2 : depth; }
  int64_t padded_columns() const { return ceil_div(columns, 16) * 16; }
  const std::byte* at(int64_t k, int64_t n) const { return data + k * k_step + n * n_step; }
};

// Contiguous rows that start `step` bytes apart.
struct Matrix {
  std::byte* data;
  int64_t step;
};

}  // namespace fused_norm::cpu

#define FN_DECLARE_CPU_KERNELS(instruction_set)                                             \
  namespace fused_norm::cpu::instruction_set {                                              \
  template <class Op>                                                                       \
  void run_rows(const Op& op, const RowProblem& problem, uint32_t begin, uint32_t end);     \
  void run_in_lanes(const Softmax& op, uint32_t begin, uint32_t end);                       \
  void transpose(const Matrix& source, const Matrix& target, int64_t rows, int64_t columns, \
                 int element_size);                                                         \
  void pack_panel(const Panel& b, float* panel);                                            \
  void multiply_panel(const float* a, int64_t pitch, int64_t rows, const Panel& b,          \
                      const float* panel, bool adds, float* sums);                          \
  void multiply_panel_on_amx(const float* a, int64_t pitch, int64_t rows, const Panel& b,   \
                             float* panel, bool adds, float* sums, float* padded);          \
  void multiply_few_rows(const float* a, int64_t pitch, int64_t rows, const Panel& b,       \
                         float* sums);                                                      \
  }

FN_DECLARE_CPU_KERNELS(DEFAULT)
FN_DECLARE_CPU_KERNELS(AVX2)
FN_DECLARE_CPU_KERNELS(AVX512)

// The `kernel` of the instruction set that has this name, if that is one of the AVX ones.
#ifdef FN_WITH_AVX
#define FN_AVX_KERNEL_OR(otherwise, name, kernel) \
  ((name) == "AVX512" ? &cpu::AVX512::kernel      \
                      : ((name) == "AVX2" ? &cpu::AVX2::kernel : (otherwise)))
#else
#define FN_AVX_KERNEL_OR(otherwise, name, kernel) decltype (&cpu::DEFAULT::kernel)(otherwise)
#endif

#define FN_CPU_KERNEL(name, kernel) FN_AVX_KERNEL_OR(&cpu::DEFAULT::kernel, name, kernel)
