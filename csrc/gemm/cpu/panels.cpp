// The GEMM kernels: packing the second factor into a panel, multiplying rows by a panel, and dot
// products where there are too few rows to pay for packing.
#include "rows/cpu/io.h"
#include "rows/cpu/kernels.h"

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
        words = {std::bit_cast<Floats>(std::bit_cast<Words>(words.low) >> 16) | odd.low,
                 std::bit_cast<Floats>(std::bit_cast<Words>(words.high) >> 16) | odd.high};
      }
      words.store(panel + n);
    }
  }
}

// With kPaired each word is two bfloat16 values, which only AVX-512 is asked to multiply.
template <bool kPaired>
Floats add_products(const Floats& sums, const Floats& a, const Floats& b) {
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (kPaired) {
    __m512 sum = sums;
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(__m512(b)), "v"(__m512(a)));
    return sum;
  }
#endif
  return at::vec::fmadd(a, b, sums);
}

template <bool kPaired>
Tile<float> add_products(const Tile<float>& sums, const Tile<float>& a, const Tile<float>& b) {
  return {add_products<kPaired>(sums.low, a.low, b.low),
          add_products<kPaired>(sums.high, a.high, b.high)};
}

// Rows of a, `pitch` words apart, and some columns of a panel and of its sums.
struct Strip {
  const float* a;
  int64_t pitch;
  int64_t rows;
  int64_t words;
  const float* panel;
  float* sums;
  bool adds;
};

// The microkernel: kRows rows from `first` on by kVectors of columns, accumulated in registers.
template <int kRows, int kVectors, bool kPaired>
FN_OUT_OF_LINE void multiply_tile(const Strip& strip, int64_t first) {
  constexpr int kWordsPerLine = 16;
  const int64_t present = std::min<int64_t>(kRows, strip.rows - first);
  const int64_t words = strip.words;
  const int64_t to_next_tile = kRows * strip.pitch;
  const float* rows[kRows];
  Floats sums[kRows * kVectors];
#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i)
    rows[i] = strip.a + (first + std::min<int64_t>(i, present - 1)) * strip.pitch;
#pragma GCC unroll 24
  for (Floats& sum : sums) sum = Floats(0);
  const float* line = strip.panel;
  for (int64_t k = 0; k < words; ++k, line += Panel::kColumns) {
    if (k % kWordsPerLine == 0) {
#pragma GCC unroll 12
      for (const float* row : rows) __builtin_prefetch(row + to_next_tile + k);
    }
    Floats columns[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) columns[j] = Floats::loadu(line + j * Floats::size());
#pragma GCC unroll 12
    for (int i = 0; i < kRows; ++i) {
      float word;  // which may be a pair of bfloat16
      std::memcpy(&word, rows[i] + k, sizeof(word));
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        Floats& sum = sums[i * kVectors + j];
        sum = add_products<kPaired>(sum, Floats(word), columns[j]);
      }
    }
  }
  float* const targets = strip.sums + first * Panel::kColumns;
  const bool adds = strip.adds;
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* target = targets + i / kVectors * Panel::kColumns + i % kVectors * Floats::size();
    if (i / kVectors < present) (adds ? sums[i] + Floats::loadu(target) : sums[i]).store(target);
  }
}

// Twelve or more accumulators hide the latency of a multiply-add.
template <int kVectors, bool kPaired>
[[gnu::flatten]] void multiply_strip(const Strip& strip) {
  constexpr int kThird = kVectors == 1 ? 4 : 2;
  int64_t row = 0;
  for (; strip.rows - row > 2 * kThird; row += 3 * kThird)
    multiply_tile<3 * kThird, kVectors, kPaired>(strip, row);
  if (strip.rows - row > kThird) return multiply_tile<2 * kThird, kVectors, kPaired>(strip, row);
  if (strip.rows > row) multiply_tile<kThird, kVectors, kPaired>(strip, row);
}

// A pair that runs along k is already one word, and moves as a float would.
Panel as_words(Panel b) {
  b.depth /= 2;
  b.k_step = sizeof(float);
  b.dtype = DType::kFloat32;
  return b;
}

// Up to kRows rows. Long columns come from memory faster as several streams, so the panel is read
// in as many parts at once as registers allow. Short ones are faster one after the other.
template <class T, int kRows, bool kPaired, bool kShort = false>
[[gnu::flatten]] void dot(const float* a, int64_t pitch, int64_t rows, const Panel& b,
                          float* sums) {
  constexpr int kSize = Tile<float>::size();
  constexpr int kColumns = kShort ? 1 : std::min((kSize == 32 ? 8 : 4) / kRows, 4);
  // The processor follows long columns by itself, unless conversions keep its queues full.
  const bool follows = sizeof(T) == 4 && kColumns > 1 && b.depth > 1024;
  const int64_t ahead = follows ? 256 : 4096 / kColumns;
  const int64_t part = ceil_div(b.columns, int64_t{kColumns});
  for (int64_t n = 0; n < part; ++n) {
    Tile<float> lanes[kRows * kColumns];
#pragma GCC unroll 8
    for (Tile<float>& sum : lanes) sum = Tile<float>(0);
    const auto add = [&](int64_t k, int64_t count) {
      Tile<float> columns[kColumns];
#pragma GCC unroll 4
      for (int j = 0; j < kColumns; ++j) {
        const std::byte* column = b.at(k, std::min(n + j * part, b.columns - 1));
        for (size_t byte = 0; byte < kSize * sizeof(T); byte += 64)
          __builtin_prefetch(column + ahead + byte, 0, 2);
        columns[j] = read_line<T>(column, sizeof(T), count);
      }
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        const float* start = a + std::min<int64_t>(i, rows - 1) * pitch + k;
        const Tile<float> row =
            read_line<float>(reinterpret_cast<const std::byte*>(start), sizeof(float), count);
#pragma GCC unroll 4
        for (int j = 0; j < kColumns; ++j)
          lanes[i * kColumns + j] = add_products<kPaired>(lanes[i * kColumns + j], row, columns[j]);
      }
    };
    int64_t k = 0;
    for (; k + kSize <= b.depth; k += kSize) add(k, kSize);
    if (k < b.depth) add(k, b.depth - k);
#pragma GCC unroll 8
    for (int i = 0; i < kRows * kColumns; ++i) {
      sums[i / kColumns * Panel::kColumns + n + i % kColumns * part] =
          at::vec::vec_reduce_all<float>(std::plus<>(), lanes[i].low + lanes[i].high);
    }
  }
}

}  // namespace

[[gnu::flatten]] void pack_panel(const Panel& piece, float* panel) {
  const bool along_k = piece.runs_along_k();
  const Panel b = along_k && piece.paired ? as_words(piece) : piece;
  visit<float>(b.dtype, [&]<class T>(T) {
    along_k ? pack_transposed<T>(b, panel) : pack_rows<T>(b, panel);
  });
}

// `panel` is b packed. `a` is paired if b is, and its rows are `pitch` words apart. The product
// replaces `sums`, or is added to them; their rows are kColumns apart.
[[gnu::flatten]] void multiply_panel(const float* a, int64_t pitch, int64_t rows, const Panel& b,
                                     const float* panel, bool adds, float* sums) {
  Strip strip{a, pitch, rows, b.words(), panel, sums, adds};
#ifdef CPU_CAPABILITY_AVX512
  constexpr void (*kStrips[2][4])(const Strip&) = {
      {multiply_strip<1, false>, multiply_strip<2, false>, multiply_strip<3, false>,
       multiply_strip<4, false>},
      {multiply_strip<1, true>, multiply_strip<2, true>, multiply_strip<3, true>,
       multiply_strip<4, true>}};
  kStrips[b.paired][b.padded_columns() / Floats::size() - 1](strip);
#else
  constexpr int kVectors = 16 / Floats::size();
  for (int64_t n = 0; n < b.columns; n += 16, strip.panel += 16, strip.sums += 16)
    multiply_strip<kVectors, false>(strip);
#endif
}

// `a` and `sums` are as above, but with at most kFewRows; b runs along k.
[[gnu::flatten]] void multiply_few_rows(const float* a, int64_t pitch, int64_t rows, const Panel& b,
                                        float* sums) {
  const auto run = [&]<class T, bool kPaired>(const Panel& panel) {
    constexpr size_t kShortBytes = 512;  // of a column
    if (rows == 1 && panel.depth * sizeof(T) <= kShortBytes)
      return dot<T, 1, kPaired, true>(a, pitch, rows, panel, sums);
    for (int64_t row = 0; row < rows; row += 4) {
      constexpr std::array kDots{dot<T, 1, kPaired>, dot<T, 2, kPaired>, dot<T, 4, kPaired>};
      kDots[std::min<int64_t>(rows - row, 3) - 1](a + row * pitch, pitch, rows - row, panel,
                                                  sums + row * Panel::kColumns);
    }
  };
  if (b.paired) return run.operator()<float, true>(as_words(b));
  visit<float>(b.dtype, [&]<class T>(T) { run.template operator()<T, false>(b); });
}

}  // namespace fused_norm::cpu::CPU_CAPABILITY
