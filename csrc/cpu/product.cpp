// What a product needs beside ATen's brgemm: its second factor in the layout that brgemm
// multiplies, and dot products where there are too few rows to pay for that.
#include "cpu/io.h"
#include "cpu/kernels.h"

namespace fused_norm::cpu::CPU_CAPABILITY {
namespace {

// Up to a tile of elements as floats, and zeros after them.
template <class T>
Tile<float> read_line(const std::byte* source, int64_t step, int64_t count) {
  const int64_t present = std::clamp<int64_t>(count, 0, Tile<float>::size());
  return load_elements<float, Codec<float, T>, T>(source, step, present);
}

// For a factor that runs along k in memory. Rows of `panel` up to the next whole tile are written.
template <class T>
void pack_transposed(const Panel& b, float* panel) {
  constexpr int kSize = Tile<float>::size();
  constexpr int kSide = 16;  // of ATen's transposition
  alignas(64) float lines[kSide][kSize];
  for (int64_t n = 0; n < b.padded_columns(); n += kSide) {
    for (int64_t k = 0; k < b.depth; k += kSize) {
      for (int i = 0; i < kSide; ++i) {
        // Sixteen short runs at a time are more than the processor's own prefetcher follows.
        for (size_t byte = 0; byte < kSize * sizeof(T); byte += 64)
          __builtin_prefetch(b.at(k, n + i + kSide) + byte);
        read_line<T>(b.at(k, n + i), b.k_step, n + i < b.columns ? b.depth - k : 0).store(lines[i]);
      }
      for (int i = 0; i < kSize; i += kSide) {
        at::vec::transpose_mxn<float, kSide, kSide>(
            &lines[0][i], kSize, panel + (k + i) * Panel::kColumns + n, Panel::kColumns);
      }
    }
  }
}

template <class T>
void pack_rows(const Panel& b, float* panel) {
  const int depth_per_word = b.paired ? 2 : 1;
  for (int64_t k = 0; k < b.depth; k += depth_per_word, panel += Panel::kColumns) {
    for (int64_t n = 0; n < b.padded_columns(); n += Tile<float>::size()) {
      for (int ahead = 16; ahead < 16 + depth_per_word; ++ahead) {
        for (size_t byte = 0; byte < Tile<float>::size() * sizeof(T); byte += 64)
          __builtin_prefetch(b.at(k + ahead, n) + byte);
      }
      Tile<float> words = read_line<T>(b.at(k, n), b.n_step, b.columns - n);
      if (b.paired) {
        const Tile<float> odd = read_line<T>(b.at(k + 1, n), b.n_step, b.columns - n);
        for (const int i : {0, 1}) {
          words[i] = std::bit_cast<Floats>(std::bit_cast<Words>(words[i]) >> 16) | odd[i];
        }
      }
      words.store(panel + n);
    }
  }
}

template <class T, int kRows>
void dot(const float* a, int64_t rows, const Panel& b, float* sums) {
  constexpr int kSize = Tile<float>::size();
  for (int64_t n = 0; n < b.columns; ++n) {
    Tile<float> lanes[kRows];
#pragma GCC unroll 8
    for (Tile<float>& row : lanes) row = Tile<float>(0);
    const auto add = [&](int64_t k, int64_t count) {
      __builtin_prefetch(b.at(k, n) + 2048);
      const Tile<float> column = read_line<T>(b.at(k, n), sizeof(T), count);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        const float* row = a + std::min<int64_t>(i, rows - 1) * b.depth + k;
        lanes[i] =
            fmadd(read_line<float>(reinterpret_cast<const std::byte*>(row), sizeof(float), count),
                  column, lanes[i]);
      }
    };
    int64_t k = 0;
    for (; k + kSize <= b.depth; k += kSize) add(k, kSize);
    if (k < b.depth) add(k, b.depth - k);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      sums[i * Panel::kColumns + n] =
          at::vec::vec_reduce_all<float>(std::plus<>(), lanes[i][0] + lanes[i][1]);
    }
  }
}

}  // namespace

[[gnu::flatten]] void pack_panel(const Panel& piece, float* panel) {
  Panel b = piece;
  const bool along_k = b.runs_along_k();
  if (along_k && b.paired) {
    // A pair is already one word, and moves as a float would.
    b.depth /= 2;
    b.k_step = sizeof(float);
    b.dtype = DType::kFloat32;
  }
  visit<float>(b.dtype, [&]<class T>(T) {
    along_k ? pack_transposed<T>(b, panel) : pack_rows<T>(b, panel);
  });
}

// `a` is contiguous and has at most kFewRows; b runs along k. The rows of `sums` are kColumns
// apart.
[[gnu::flatten]] void multiply_few_rows(const float* a, int64_t rows, const Panel& b, float* sums) {
  visit<float>(b.dtype, [&]<class T>(T) {
    if (rows == 1) return dot<T, 1>(a, rows, b, sums);
    if (rows <= 4) return dot<T, 4>(a, rows, b, sums);
    dot<T, Panel::kFewRows>(a, rows, b, sums);
  });
}

}  // namespace fused_norm::cpu::CPU_CAPABILITY
