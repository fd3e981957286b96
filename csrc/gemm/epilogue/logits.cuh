// A thread's part of a tile of the GEMM, on its way to becoming probabilities.
#pragma once

#include <numbers>

#include "gemm/epilogue/accumulator.cuh"
#include "gemm/epilogue/pairwise_sum.cuh"
#include "gemm/epilogue/store.cuh"
#include "gemm/epilogue/tanh.cuh"
#include "gemm/sm90/kernels.h"

namespace fused_norm::cuda {

// For each of a thread's two rows, the bits of exponent that a unit of its logits is worth.
struct Rates {
  float of[2];
};

struct Ignore {
  FN_KERNEL void operator()(const auto&...) const {}
};

template <int kTile, Extras kExtras>
class Logits : public Accumulator<kTile> {
  using Base = Accumulator<kTile>;
  static constexpr int kBlocks = kTile / 8;

 public:
  using Base::column;
  using Base::each;
  using Base::first_column;
  using Base::first_row;
  using Base::half;
  using Base::lane;
  using Base::row;
  using Base::values;

  FN_KERNEL explicit Logits(const SoftmaxArguments& arguments)
      : gemm_(arguments.gemm), result_map_(arguments.maps[Gemm::kResult]) {}

  FN_KERNEL void place(const Task& task, int warp) {
    position_ = gemm_.batch.locate(task.matrix);
    first_row = task.first_row + warp * kWarpRows;
    lost_[0] = lost_[1] = 0;
  }

  FN_KERNEL bool exists() const { return first_row < gemm_.m; }
  FN_KERNEL bool leads(int half) const { return lane() % 4 == 0 && row(half) < gemm_.m; }

  // Logits, and the maxima in Totals, are held divided by this. Where it can, the scale so joins
  // the exponential's own factor.
  FN_KERNEL float unit() const { return defers_scale() ? gemm_.scale : 1; }
  FN_KERNEL float rate() const { return unit() * kNaturalRate; }

  // From the accumulator to logits: -inf where they are masked or outside the matrix.
  FN_KERNEL void make(int tile_first) {
    if (caps()) take_tanh(gemm_.before_tanh);
    const float scale = gemm_.scale;  // read in each branch, it makes kRescale spill
    if (has(Gemm::kBias)) {
      add_bias(tile_first, scale);
    } else if (!defers_scale()) {
      each([&](float& x, int) { x *= scale; });
    }
    if (has(Gemm::kMask)) {
      for_each_pair<uint8_t, uint16_t>(Gemm::kMask, tile_first,
                                       [&](float& x, uint32_t pair, int i) {
                                         if ((pair & 0xffU << 8 * i) == 0) x = kMinusInfinity;
                                       });
    }
    hide_outside(tile_first, gemm_.causal);
  }

  // Given all at once, the compiler starts so many that registers spill. It cannot see that the
  // branches between them are always taken.
  FN_KERNEL void take_tanh(float factor) {
    constexpr int kTogether = 16;
#pragma unroll
    for (int first = 0; first < kTile / 2; first += kTogether) {
      if (gemm_.k + first == 0) continue;
#pragma unroll
      for (int e = first; e < first + kTogether; ++e)
        values[e] = hyperbolic_tangent(values[e] * factor);
    }
  }

  FN_KERNEL void hide_outside(int tile_first, bool causal) {
    if (tile_first + kTile <= (causal ? min(gemm_.n, first_row + 1) : gemm_.n)) return;
    int kept[2];
#pragma unroll
    for (int h = 0; h < 2; ++h)
      kept[h] = (causal ? min(gemm_.n, row(h) + 1) : gemm_.n) - first_column(tile_first);
    each([&](float& x, int e) { x = column(e) < kept[half(e)] ? x : kMinusInfinity; });
  }

  // Takes this thread's logits into its totals, whose maxima a row's four lanes share, and with
  // kWeights leaves each one's w in its place. Its two steps follow.
  template <bool kWeights = true>
  FN_KERNEL void absorb(Totals (&totals)[2]) {
    const Rates rates{{rate(), rate()}};
    raise(totals, rates);
    add_weights<kWeights>(totals, rates);
  }

  // Moves the totals to maxima that cover the tile. Calls rescale(half, step) before a sum takes
  // that MaximumStep.
  template <class Rescale = Ignore>
  FN_KERNEL void raise(Totals (&totals)[2], const Rates& rates, Rescale rescale = {}) {
    float maxima[4] = {values[0], values[1], values[2], values[3]};
    each([&](float& x, int e) {
      if (e >= 4) maxima[e % 4] = fmaxf(maxima[e % 4], x);
    });
    raise(totals, {fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3])}, rates, rescale);
  }
  // The same, given this thread's largest logits.
  template <class Rescale = Ignore>
  FN_KERNEL void raise(Totals (&totals)[2], const float (&own)[2], const Rates& rates,
                       Rescale rescale = {}) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float maximum = Base::template across_lanes<Max>(fmaxf(totals[h].maximum, own[h]));
      const MaximumStep step = totals[h].step_to(maximum, rates.of[h]);
      rescale(h, step);
      totals[h] = {maximum, totals[h].sum * step.factor};
      lost_[h] *= step.factor;
    }
  }

  // Kahan's sum. Beside a dominant logit, tiles of small weights would all round the same way.
  FN_KERNEL void add_tile(Totals (&totals)[2], int half, float weight) {
    const float before = totals[half].sum;
    weight += lost_[half];
    totals[half].sum += weight;
    lost_[half] = (before - totals[half].sum) + weight;
  }

  // Calls visit(element, w, log2 w).
  template <class Visit>
  FN_KERNEL void each_weight(const Totals (&totals)[2], const Rates& rates, Visit visit) {
    const float shifts[2] = {shift_for(totals[0].maximum), shift_for(totals[1].maximum)};
    each([&](float& x, int e) {
      const float exponent = (x - shifts[half(e)]) * rates.of[half(e)];
      visit(e, power_of_two(exponent), exponent);
    });
  }

  template <bool kWeights = true, class Visit = Ignore>
  FN_KERNEL void add_weights(Totals (&totals)[2], const Rates& rates, Visit visit = {}) {
    PairwiseSum<kTile / 4> sums[2];
    const auto add = [&](float weight, int e) { sums[half(e)].add(Base::place_in_row(e), weight); };
    each_weight(totals, rates, [&](int e, float weight, float exponent) {
      visit(e, weight, exponent);
      // In place, no exponential waits for a free register.
      if constexpr (kWeights) {
        values[e] = weight;
      } else {
        add(weight, e);
      }
    });
    if constexpr (kWeights) each(add);
    add_tile(totals, 0, sums[0].total());
    add_tile(totals, 1, sums[1].total());
  }

  // After `absorb`, the lanes that share a row have one maximum, and each a part of the sum.
  static FN_KERNEL Totals of_four_lanes(const Totals& totals) {
    return {totals.maximum, Base::template across_lanes<Sum>(totals.sum)};
  }

  FN_KERNEL float divisor(const Totals& whole_row) const {
    return divisor_for(whole_row.sum, gemm_.empty_divisor);
  }

  // These two lead from logits to the result.
  FN_KERNEL void take_logarithms(const Totals (&whole_rows)[2]) {
    subtract_totals(whole_rows, unit(), std::numbers::ln2_v<float>);
  }
  FN_KERNEL void take_probabilities(const Totals (&whole_rows)[2]) {
    subtract_totals(whole_rows, rate(), 1);
    each([](float& x, int) { x = power_of_two(x); });
  }

  FN_KERNEL void put_statistics(const Totals (&whole_rows)[2]) const {
    if (!gemm_.has(Gemm::kMaximum)) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (!leads(h)) continue;
      const float maximum = whole_rows[h].maximum * unit();
      *address<float>(Gemm::kMaximum, row(h)) = reported_maximum(maximum, whole_rows[h].sum);
      *address<float>(Gemm::kLogSumExp, row(h)) = log_sum_exp(maximum, whole_rows[h].sum);
    }
  }

  // The result is contiguous.
  FN_KERNEL void write(int tile_first, EpilogueStore& store) const {
    visit_narrow(gemm_.batch.dtype(Gemm::kResult), [&]<class T>(T) {
      if constexpr (sizeof(T) == 4) {
        store_floats(tile_first);
      } else {
        write_pairs(tile_first, store, Packing<T>::pack);
      }
    });
  }
  template <class Pack>
  FN_KERNEL void write_pairs(int tile_first, EpilogueStore& store, Pack pack) const {
    const auto for_each_box = [&](auto write_box) {
#pragma unroll
      for (int box = 0; box < kTile / kBox; ++box) {
        write_box([&](int pair) { return pack(values + box * Base::kPerBox + 2 * pair); },
                  tile_first + box * kBox);
      }
    };
    if (gemm_.has_aligned_result()) [[likely]] {
      const auto [x, y, z] = position_.at;
      const int matrix[] = {static_cast<int>(x), static_cast<int>(y), static_cast<int>(z)};
      return for_each_box([&](auto pair, int first) {
        store.write(pair, {&result_map_, {first, first_row, matrix[0], matrix[1], matrix[2]}});
      });
    }
    std::byte* start = address<std::byte>(Gemm::kResult, first_row) + 2 * int64_t{tile_first};
    for_each_box([&](auto pair, int first) {
      store.write(pair, start + 2 * (first - tile_first), 2U * gemm_.n, gemm_.m - first_row,
                  gemm_.n - first);
    });
  }

  template <class T>
  FN_KERNEL T* address(int slot, int row) const {
    return reinterpret_cast<T*>(gemm_.batch.address(slot, position_, row * gemm_.row_step[slot]));
  }

 private:
  FN_KERNEL bool has(int slot) const { return kExtras != Extras::kNone && gemm_.has(slot); }
  FN_KERNEL bool caps() const { return kExtras == Extras::kCap && gemm_.before_tanh != 0; }

  // To the logarithms of the probabilities, in a base that the two factors choose.
  FN_KERNEL void subtract_totals(const Totals (&whole_rows)[2], float per_logit, float per_bit) {
    const float shifts[2] = {shift_for(whole_rows[0].maximum), shift_for(whole_rows[1].maximum)};
    const float logs[2] = {-__log2f(divisor(whole_rows[0])) * per_bit,
                           -__log2f(divisor(whole_rows[1])) * per_bit};
    each([&](float& x, int e) { x = fmaf(x - shifts[half(e)], per_logit, logs[half(e)]); });
  }

  // Within bounds that keep rate() a normal number.
  FN_KERNEL bool defers_scale() const {
    return !has(Gemm::kBias) && gemm_.scale > 0x1p-60F && gemm_.scale < 0x1p60F;
  }

  FN_KERNEL void add_bias(int tile_first, float scale) {
    visit_narrow(gemm_.batch.dtype(Gemm::kBias), [&]<class T>(T) {
      using Element = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
      using Pair = std::conditional_t<sizeof(T) == 2, uint32_t, unsigned long long>;
      for_each_pair<Element, Pair>(Gemm::kBias, tile_first, [&](float& x, Pair pair, int i) {
        const auto word = static_cast<uint32_t>(uint64_t{pair} >> (sizeof(T) == 2 ? 0 : 32 * i));
        x = fmaf(x, scale, Packing<T>::unpack(word, i));
      });
    });
  }

  // Calls use(x, pair, i), where x's element of the operand is the i-th of `pair`. Outside the
  // matrix, that is the nearest element inside.
  template <class Element, class Pair, class Use>
  FN_KERNEL void for_each_pair(int slot, int tile_first, Use use) {
    const int64_t step = gemm_.batch.column_step[slot];
    const int first = ptx::pinned(first_column(tile_first));
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto* start = address<const std::byte>(slot, min(row(h), gemm_.m - 1));
      const auto use_pair = [&](int block, Pair pair) {
        use(values[4 * block + 2 * h], pair, 0);
        use(values[4 * block + 2 * h + 1], pair, 1);
      };
      const bool aligned = reinterpret_cast<uintptr_t>(start) % sizeof(Pair) == 0;
      if (step == sizeof(Element) && gemm_.n % 2 == 0 && __all_sync(kAllLanes, aligned)) {
        const Pair* pairs = reinterpret_cast<const Pair*>(start) + first / 2;
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          use_pair(block, 8 * block < gemm_.n - first ? __ldca(pairs + 4 * block) : Pair{});
        }
      } else {
        const auto element = [&](int column) -> Pair {
          return __ldca(
              reinterpret_cast<const Element*>(start + min(first + column, gemm_.n - 1) * step));
        };
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          use_pair(block, element(8 * block) | element(8 * block + 1) << 8 * sizeof(Element));
        }
      }
    }
  }

  FN_KERNEL void store_floats(int tile_first) const {
    const int first = ptx::pinned(first_column(tile_first));
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      auto* start = reinterpret_cast<std::byte*>(address<float>(Gemm::kResult, row(h)) + first);
      const int left = row(h) < gemm_.m ? gemm_.n - first : 0;
      const auto bits = [&](int block, int i) {
        return __float_as_uint(values[4 * block + 2 * h + i]);
      };
      if (gemm_.n % 2 == 0) {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          ptx::store(start + 32 * block, uint64_t{bits(block, 1)} << 32 | bits(block, 0),
                     8 * block < left);
        }
      } else {
#pragma unroll
        for (int i = 0; i < 2 * kBlocks; ++i) {
          ptx::store(start + 32 * (i / 2) + 4 * (i % 2), bits(i / 2, i % 2),
                     8 * (i / 2) + i % 2 < left);
        }
      }
    }
  }

  const Gemm& gemm_;
  const CUtensorMap& result_map_;
  Position position_;
  float lost_[2];  // to rounding, of each row's sum
};

}  // namespace fused_norm::cuda
