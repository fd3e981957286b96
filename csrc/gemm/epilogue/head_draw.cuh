// Head::Goal::kDraw. A token's probability is that of its slice, times that of its box of 64
// columns within the slice, times its own within the box. This draws each slice's box, by reservoir
// sampling: a new box replaces the one in memory with its share of all the weight so far. That
// takes one random number a tile, where Gumbel noise would take one for each logit.
#pragma once

#include "gemm/epilogue/head.cuh"

namespace fused_norm::cuda {

// SplitMix64's output number `counter`, in [0, 1). Small values keep all of float32's precision.
FN_KERNEL float uniform_at(uint64_t seed, uint32_t counter) {
  uint64_t z = seed + (counter + 1) * 0x9e3779b97f4a7c15ULL;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ULL;
  z = (z ^ z >> 27) * 0x94d049bb133111ebULL;
  return __ull2float_rz(z ^ z >> 31) * 0x1p-64F;
}

class Draw : public HeadEpilogue<kSliceTile> {
 public:
  using HeadEpilogue::HeadEpilogue;

  FN_KERNEL void begin(const Task& task) {
    HeadEpilogue::begin(task);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int token = max(tokens_[h], 0);
      seeds_[h] = head_.randomness[token * Head::kDraws + Head::kAmongBoxes];
      greedy_[h] = Temperature(head_, token).greedy;
      places_[h] = token * head_.slices + task.slice;
      drawn_[h] = 0;
    }
  }

  // Here all four lanes hold their row's whole sum.
  template <class Ring>
  FN_KERNEL void take_tile(Ring&, int tile_first, int) {
    if (!exists()) return;
    make(tile_first);
    logits_.raise(totals_, rates());
    PairwiseSum<Part::kPerBox / 2> sums[2][kBoxes];
    logits_.each_weight(totals_, rates(), [&](int e, float weight, float) {
      sums[Part::half(e)][e / Part::kPerBox].add(Part::place_in_row(e % Part::kPerBox), weight);
    });
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float through[kBoxes];
#pragma unroll
      for (int box = 0; box < kBoxes; ++box)
        through[box] =
            (box > 0 ? through[box - 1] : 0) + Part::across_lanes<Sum>(sums[h][box].total());
      const float before = totals_[h].sum;
      logits_.add_tile(totals_, h, through[kBoxes - 1]);
      // A greedy token has no weight but at its largest logits, and keeps the first of these.
      const float mark = greedy_[h] ? (before > 0 ? INFINITY : 0)
                                    : uniform_at(seeds_[h], tile_first / kTile) * totals_[h].sum;
      int chosen = tokens_[h] >= 0 ? 0 : kBoxes;
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) chosen += mark < through[box] ? 0 : 1;
      if (chosen >= kBoxes) continue;
      drawn_[h] = tile_first + chosen * kBox;
      auto* kept = reinterpret_cast<std::byte*>(head_.boxes + int64_t{places_[h]} * kBox +
                                                Part::first_column(0));
#pragma unroll
      for (int pair = 0; pair < kTile / 8; ++pair) {
        const float* x = logits_.values + 4 * pair + 2 * h;
        ptx::store(kept + pair % 8 * 32,
                   uint64_t{__float_as_uint(x[1])} << 32 | __float_as_uint(x[0]),
                   chosen == pair / 8);
      }
    }
  }

  FN_KERNEL void end_pass(const Task&, int) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (leads(h)) head_.shortlists[places_[h]] = {totals(h), 0, drawn_[h]};
    }
  }

 private:
  uint64_t seeds_[2];
  bool greedy_[2];
  int places_[2];  // among the shortlists
  int drawn_[2];   // the box's first column
};

}  // namespace fused_norm::cuda
