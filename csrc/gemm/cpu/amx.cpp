// The panel's GEMM for bfloat16 on AMX, Intel's matrix unit. ATen's brgemm generates such code at
// run time, and crashes if it gets no memory for that.
#ifdef CPU_CAPABILITY_AVX512
#include <immintrin.h>

#include <atomic>
#include <cstring>

#include "rows/cpu/kernels.h"

namespace fused_norm::cpu::CPU_CAPABILITY {
namespace {

constexpr int kSide = 16;  // of a tile register, in rows and in words
constexpr int64_t kPanelStep = Panel::kColumns * sizeof(float);
constexpr int64_t kRowStep = Panel::kDepth * sizeof(float);
static_assert(Panel::kAmxRows == 2 * kSide);

constexpr struct alignas(64) {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
} kEightWholeTiles;

// Registers 0 to 3 hold 32 by 32 sums, 4 and 5 the rows, and 6 and 7 the columns. The panel
// is streamed, as it would push the rows out of L1.
void multiply_square(const float* a, const float* panel, int64_t words, bool adds, float* sums) {
  float* const lower = sums + kSide * Panel::kColumns;
  // The compiler is not told that a tile's load reads memory.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  if (adds) {
    _tile_loadd(0, sums, kPanelStep);
    _tile_loadd(1, sums + kSide, kPanelStep);
    _tile_loadd(2, lower, kPanelStep);
    _tile_loadd(3, lower + kSide, kPanelStep);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int64_t k = 0; k < words; k += kSide, panel += kSide * Panel::kColumns) {
    _tile_loadd(4, a + k, kRowStep);
    _tile_stream_loadd(6, panel, kPanelStep);
    _tile_dpbf16ps(0, 4, 6);
    _tile_stream_loadd(7, panel + kSide, kPanelStep);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, a + kSide * Panel::kDepth + k, kRowStep);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, sums, kPanelStep);
  _tile_stored(1, sums + kSide, kPanelStep);
  _tile_stored(2, lower, kPanelStep);
  _tile_stored(3, lower + kSide, kPanelStep);
}

}  // namespace

// As multiply_panel. Both factors are padded with zeros to whole tiles along k, the rows in
// `padded`. Sums past the last row or column are of whatever those buffers held.
[[gnu::flatten]] void multiply_panel_on_amx(const float* a, int64_t pitch, int64_t rows,
                                            const Panel& b, float* panel, bool adds, float* sums,
                                            float* padded) {
  const int64_t words = b.words();
  const size_t missing = (-words & (kSide - 1)) * sizeof(float);
  std::memset(panel + words * Panel::kColumns, 0, missing * Panel::kColumns);
  _tile_loadconfig(&kEightWholeTiles);
  for (int64_t first = 0; first < rows; first += Panel::kAmxRows) {
    for (int64_t row = 0; row < Panel::kAmxRows && first + row < rows; ++row) {
      float* const target = padded + row * Panel::kDepth;
      std::memcpy(target, a + (first + row) * pitch, words * sizeof(float));
      if (missing > 0) std::memset(target + words, 0, missing);
    }
    for (int64_t n = 0; n < b.columns; n += 2 * kSide)
      multiply_square(padded, panel + n, words, adds, sums + first * Panel::kColumns + n);
  }
  _tile_release();
}

}  // namespace fused_norm::cpu::CPU_CAPABILITY
#endif
