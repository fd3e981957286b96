// Neighbouring rows that run across memory, one to each lane of a tile.
#pragma once

#include "rows/cpu/row.h"

namespace fused_norm::cpu::CPU_CAPABILITY {

// An Io's tile is here one column of the rows, so it gets `turned`, in which each operand's column
// step is the step from row to row. Unless they are resident, the rows are read for each pass.
template <class Op, bool kResident>
class LaneRows {
 public:
  using Io = FastestMixedIo;
  using Real = float;
  using Tile = Io::Tile;

  LaneRows(const Op& op, const Rows& turned, const Position& first, int count, float* cache)
      : op_(op), turned_(turned), first_(first), count_(count), cache_(cache) {}

  bool has(int feature) const { return op_.rows.features.has(feature); }
  static Tile exp(const Tile& x) { return Io::exp(x); }

  template <class Function>
  static Tile each(const Tile& tile, Function function) {
    float values[Io::kSize];
    tile.store(values);
    for (float& value : values) value = function(value);
    return Tile::load(values);
  }

  template <class Reduction, class Map>
  Tile reduce(Reduction, Map map) {
    const auto reduce_block = [&](int64_t first, int64_t end) {
      if (!cached_) {
        for_each_column(first, end, [&](const Io& io, float* cached) {
          prefetch(io.starts[Op::kInput]);
          op_.load(io).store(cached);
        });
      }
      cached_ = kResident;
      return accumulate<Reduction>(end - first,
                                   [&](float* cached) { return map(Tile::load(cached)); });
    };
    const int64_t width = op_.rows.width;
    if constexpr (kResident) return reduce_block(0, width);
    std::array<double, Io::kSize> totals;
    totals.fill(Reduction::identity);
    float values[Io::kSize];
    for (int64_t first = 0; first < width; first += kBlock) {
      reduce_block(first, std::min(first + kBlock, width)).store(values);
      for (int i = 0; i < Io::kSize; ++i)
        totals[i] = Reduction::merge(totals[i], double{values[i]});
    }
    for (int i = 0; i < Io::kSize; ++i) values[i] = static_cast<float>(totals[i]);
    return Tile::load(values);
  }

  // Follows a first `reduce`.
  template <class Reduction, class Map>
  Tile reduce_and_keep(Reduction reduction, Map map) {
    if constexpr (!kResident) return reduce(reduction, map);
    return accumulate<Reduction>(op_.rows.width, [&](float* cached) {
      const Tile tile = map(Tile::load(cached));
      tile.store(cached);
      return tile;
    });
  }
  template <class Map>
  static Tile kept(Map map, const Tile& tile) {
    return kResident ? tile : map(tile);
  }

  template <class Store>
  void finish(Store store) {
    for_each_column(0, op_.rows.width, [&](const Io& io, float* cached) {
      prefetch(io.starts[Op::kResult]);
      store(io, kResident ? Tile::load(cached) : op_.load(io), op_.request_rest(io));
    });
  }

 private:
  static constexpr int kRun = kTilesPerRun * Io::kSize;
  static constexpr int64_t kBlock = kTilesPerBlock * Io::kSize;
  static_assert(kShortWidth <= kBlock, "resident rows are one block of the cache");

  // Later rows of a column: the processor cannot follow so many columns by itself.
  static void prefetch(const std::byte* column) {
    __builtin_prefetch(column + 256);
    __builtin_prefetch(column + 320);
  }

  template <class Visit>
  void for_each_column(int64_t first, int64_t end, Visit visit) const {
    constexpr int kSlots = Op::kQuery;  // indices have no lanes
    const Rows& rows = op_.rows;
    RowStarts starts{};
    for (int slot = 0; slot < kSlots; ++slot)
      starts[slot] = rows.address(slot, first_, first * rows.column_step[slot]);
    for (int64_t column = first; column < end; ++column) {
      visit(Io{Io::IoBase{{}, turned_, rows.features, first_, starts, 0, count_}},
            cache_ + column % kBlock * Io::kSize);
      for (int slot = 0; slot < kSlots; ++slot) starts[slot] += rows.column_step[slot];
    }
  }

  // In Row's order, for the same bits: runs of columns a tile apart, then half onto half.
  template <class Reduction, class Source>
  Tile accumulate(int width, Source source) const {
    alignas(Tile) float totals[Io::kSize][Io::kSize];  // tiles would be set to zero first
    int count = std::min<int>(width, Io::kSize);
    for (int i = 0; i < count; ++i) {
      Tile total(Reduction::identity);
      for (int first = i; first < width; first += kRun) {
        Tile run(Reduction::identity);
        for (int column = first; column < std::min(first + kRun, width); column += Io::kSize)
          run = Reduction::add(run, source(cache_ + column * Io::kSize));
        total = Reduction::merge(total, run);
      }
      total.store(totals[i]);
    }
    for (int half = Io::kSize / 2; half > 0; half /= 2) {
      for (; count > half; --count) {
        float* const total = totals[count - 1 - half];
        Reduction::merge(Tile::load(total), Tile::load(totals[count - 1])).store(total);
      }
    }
    return Tile::load(totals[0]);
  }

  const Op& op_;
  const Rows& turned_;
  Position first_;
  int count_;
  float* cache_;
  bool cached_ = false;
};

}  // namespace fused_norm::cpu::CPU_CAPABILITY
