// One row on one thread.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "rows/cpu/block.h"
#include "rows/cpu/exponential.h"
#include "rows/cpu/io.h"

namespace fused_norm::cpu::CPU_CAPABILITY {

// Similar terms all round the same way, so a sum's error grows with the number added in sequence.
// A lane adds a run's values, then a block's runs; the blocks' totals are added in double.
inline constexpr int kTilesPerRun = 8;
inline constexpr int kTilesPerBlock = 4 * kTilesPerRun;

template <class Op, class Io, Specialization kSpecialization, bool kResident>
class Row {
 public:
  using Real = typename Io::Real;
  using Tile = typename Io::Tile;
  static constexpr bool kPeelsUsualCase = !Io::kCompact;

  // Row `index` of the block. If it is resident, `cache` has room for its whole tiles.
  Row(const Op& op, const Block& block, int64_t index, Real* cache)
      : op_(op), position_(block.first), cache_(cache), rows_ahead_(block.count) {
    position_.at[0] += index;
#pragma GCC unroll 16
    for (int slot = 0; slot < kFirstStatistic; ++slot)
      starts_[slot] = block.starts[slot] + index * op.rows.operand[slot].step[0];
  }

  // Says that a first `reduce` has been made, by another Row with this cache.
  void assume_cached() { cached_ = true; }

  bool has(int feature) const { return features().has(feature); }
  const Position& position() const { return position_; }
  static bool leads() { return true; }
  static bool any(bool condition) { return condition; }

  template <class Function>
  static Real each(Real value, Function function) {
    return function(value);
  }
  static Tile exp(const Tile& x) { return Io::exp(x); }
  static Tile tanh(const Tile& x) { return Io::tanh(x); }
  static Real first(const Tile& x) {
    Real value;
    x.low.store(&value, 1);
    return value;
  }
  static Tile at_least(const Tile& x, Real low) { return clamp_min(x, Tile(low)); }

  // Follows a first `reduce`.
  template <class Reduction, class Map>
  Real reduce_and_keep(Reduction reduction, Map map) {
    if constexpr (!kResident) return reduce(reduction, map);
    return accumulate<Reduction>([&](const Io& io) {
      const Tile tile = map(from_cache(io));
      tile.store(cache_ + io.first);
      return tile;
    });
  }
  template <class Map>
  static Tile kept(Map map, const Tile& tile) {
    return kResident ? tile : map(tile);
  }

  template <class Reduction, class Map>
  Real reduce(Reduction, Map map) {
    if constexpr (!kResident) {
      return accumulate<Reduction>([&](const Io& io) { return map(values(io, op_.load(io))); });
    }
    if (cached_) return accumulate<Reduction>([&](const Io& io) { return map(from_cache(io)); });
    cached_ = true;
    return accumulate<Reduction>([&](const Io& io) {
      const Tile loaded = op_.load(io);
      op_.loaded(io, loaded);
      const Tile tile = op_.prepare(io, loaded, op_.request_rest(io));
      tile.store(cache_ + io.first);
      return map(tile);
    });
  }

  float statistic(int slot) const {
    return *reinterpret_cast<const float*>(op_.rows.address(slot, position_));
  }

  // `result` takes what `finish` gives a store. From now on, what this returns stands for it.
  template <class Result>
  auto keep(Result result) {
    cache_results(result);
    return cached_or(result);
  }

  template <class Result>
  Real magnitude(Result result) const {
    return magnitude(result, 0, op_.rows.width);
  }

  // In each column, factor(the number of its group, the group's magnitude, true). For `finish`.
  template <class Result, class Factor>
  Tile per_group(const Io& io, const Tile&, Result result, int size, Factor factor) {
    if ((io.first & (size - 1)) == 0) {
      const auto largest = static_cast<float>(magnitude(result, io.first, io.first + size));
      group_factor_ = factor(io.first >> std::countr_zero<unsigned>(size), largest, true);
    }
    return Tile(group_factor_);
  }

  void rebase(Real scale, Real pivot) {
    scale_ *= scale;
    pivot_ = pivot_ * scale + pivot;
    if constexpr (!kResident) return;
    for_each_tile(0, op_.rows.width, [&](const Io& io) {
      (from_cache(io) * Tile(scale) - Tile(pivot)).store(cache_ + io.first);
    });
  }

  template <class Store>
  void finish(Store store) {
    if constexpr (kResident) {
      for_each_tile(0, op_.rows.width, [&](const Io& io) {
#pragma GCC unroll 2
        for (int slot = 0; slot < Op::kStreamedInputs; ++slot) io.prefetch_row(slot, rows_ahead_);
        store(io, from_cache(io), op_.request_rest(io));
      });
      return;
    }
    for_each_tile(0, op_.rows.width, [&](const Io& io) {
      const Tile tile = op_.load(io);
      // A store that measures a group loads this tile again, and `loaded` may overwrite it.
      store(io, values(io, tile), op_.request_rest(io));
      op_.loaded(io, tile);
    });
  }

 protected:
  // The two halves of `keep`.
  template <class Result>
  void cache_results(Result result) {
    if constexpr (kResident) {
      if (!cached_) reduce(Sum{}, [](const Tile& x) { return x; });
      if (!keeps_results()) return;
      for_each_tile(0, op_.rows.width, [&](const Io& io) {
        result(io, from_cache(io), op_.request_rest(io)).store(cache_ + io.first);
      });
    }
  }
  template <class Result>
  auto cached_or(Result result) const {
    return [kept = keeps_results(), result](const Io& io, const Tile& x, const auto& affine) {
      return kept ? x : result(io, x, affine);
    };
  }

 private:
  static constexpr int64_t kRun = kTilesPerRun * Io::kSize;
  static constexpr int64_t kBlock = kTilesPerBlock * Io::kSize;

  Features features() const { return kSpecialization.fold(op_.rows.features); }
  // Only scales look at a result twice.
  bool keeps_results() const {
    return kResident && (has(Op::kScalePerRow) || has(Op::kScalePerGroup));
  }
  // The columns after the last whole tile. What follows from it is computed once for all rows.
  int tail() const { return static_cast<int>(op_.rows.width & (Io::kSize - 1)); }
  Tile from_cache(const Io& io) const { return Tile::load(cache_ + io.first); }
  Tile values(const Io& io, const Tile& loaded) const {
    return op_.prepare(io, loaded, op_.request_rest(io)) * Tile(scale_) - Tile(pivot_);
  }

  template <class Visit>
  void for_each_tile(int64_t first, int64_t end, Visit visit) const {
    const auto io = [&](int count) {
      return Io{typename Io::IoBase{{}, op_.rows, features(), position_, starts_, first, count}};
    };
    if constexpr (Io::kCompact) {
      for (; first < end; first += Io::kSize)
        visit(io(static_cast<int>(std::min<int64_t>(end - first, Io::kSize))));
    } else {
      for (; first + Io::kSize <= end; first += Io::kSize) visit(io(Io::kSize));
      if (first < end) visit(io(tail()));
    }
  }

  template <class Result>
  Real magnitude(Result result, int64_t begin, int64_t end) const {
    const auto source = [&](const Io& io) {
      if constexpr (kResident) return from_cache(io);
      return result(io, values(io, op_.load(io)), op_.request_rest(io));
    };
    return accumulate<Magnitude>(source, begin, end);
  }

  template <class Reduction, class Source>
  Real accumulate(Source source) const {
    return accumulate<Reduction>(source, 0, op_.rows.width);
  }

  template <class Reduction, class Source>
  Real accumulate(Source source, int64_t begin, int64_t end) const {
    double total = Reduction::identity;
    for (int64_t first = begin; first < end; first += kBlock) {
      Tile lanes(Reduction::identity);
      Tile run = lanes;
      for_each_tile(first, std::min(first + kBlock, end), [&](const Io& io) {
        Tile tile = source(io);
        if (io.count < Io::kSize) tile = select(in_tail_, tile, Tile(Reduction::identity));
        run = Reduction::add(run, tile);
        if (std::is_base_of_v<Sum, Reduction> && io.count == Io::kSize &&
            (io.first + Io::kSize) % kRun == 0) [[unlikely]] {
          lanes = lanes + std::exchange(run, Tile(0));
        }
      });
      lanes = std::is_base_of_v<Sum, Reduction> ? lanes + run : run;
      if constexpr (!std::is_same_v<Reduction, Magnitude>) lanes = Io::to_column_order(lanes);
      const auto merge = [](const auto& a, const auto& b) { return Reduction::merge(a, b); };
      const Real block = at::vec::vec_reduce_all<Real>(merge, merge(lanes.low, lanes.high));
      if (end - begin <= kBlock) return block;
      total = merge(total, double{block});
    }
    return static_cast<Real>(total);
  }

  const Op& op_;
  Tile in_tail_ = Io::from_column_order(Tile::indices()) < Tile(tail());
  Position position_;
  RowStarts starts_;
  Real* cache_;
  int64_t rows_ahead_;  // to the row that is prefetched
  bool cached_ = false;
  float group_factor_ = 1;
  Real scale_ = 1;
  Real pivot_ = 0;
};

}  // namespace fused_norm::cpu::CPU_CAPABILITY
