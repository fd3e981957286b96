// Runs an operation on a block of rows in stages: one reduction for every row, then the next, and
// last the stores.
//
// A row's reductions form a chain of latencies, which is most of a narrow row's time and too long
// for the processor to overlap with the next row's. Within a stage it overlaps many rows.
#pragma once

#include <type_traits>

#include "rows/cpu/row.h"

namespace fused_norm::cpu::CPU_CAPABILITY {

// In the order in which the norms and softmaxes take them, each at most once.
enum Stage : int { kMax, kSum, kSquares, kMagnitude, kStore };

template <class Reduction>
inline constexpr Stage kStageOf = std::is_same_v<Reduction, Max>   ? kMax
                                  : std::is_same_v<Reduction, Sum> ? kSum
                                                                   : kSquares;

// What a row's stages hand on.
struct Progress {
  float totals[kStore];
  bool hard = false;  // see Measurement; such a row gets no later stage
};

// Each stage runs the whole operation. This Row gives it the totals of earlier stages, and does
// nothing for later ones, so the compiler drops all but the stage's own work.
template <class Row, Stage kStage>
class RowStage : public Row {
 public:
  using Tile = typename Row::Tile;

  RowStage(const Row& row, Progress& progress) : Row(row), progress_(progress) {}

  static bool leads() { return kStage == kStore; }
  bool any(bool hard) {
    if constexpr (kStage == kSquares) progress_.hard = hard;
    return false;
  }
  static void rebase(float, float) {}

  template <class Reduction, class Map>
  float reduce(Reduction reduction, Map map) {
    constexpr Stage kOwn = kStageOf<Reduction>;
    if constexpr (kOwn == kStage) progress_.totals[kOwn] = Row::reduce(reduction, map);
    this->assume_cached();
    return total<kOwn>();
  }

  template <class Reduction, class Map>
  float reduce_and_keep(Reduction reduction, Map map) {
    constexpr Stage kOwn = kStageOf<Reduction>;
    if constexpr (kOwn == kStage) progress_.totals[kOwn] = Row::reduce_and_keep(reduction, map);
    return total<kOwn>();
  }

  template <class Result>
  auto keep(Result result) {
    if constexpr (kStage == kMagnitude) this->cache_results(result);
    return this->cached_or(result);
  }

  template <class Result>
  float magnitude(Result result) {
    if constexpr (kStage == kMagnitude) progress_.totals[kMagnitude] = Row::magnitude(result);
    return total<kMagnitude>();
  }

  template <class Store>
  void finish(Store store) {
    if constexpr (kStage == kStore) Row::finish(store);
  }

 private:
  template <Stage kOwn>
  float total() const {
    return kOwn <= kStage ? progress_.totals[kOwn] : 1;
  }

  Progress& progress_;
};

}  // namespace fused_norm::cpu::CPU_CAPABILITY
