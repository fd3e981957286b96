// Neighbouring rows that run across memory, one to each lane of a tile.
#pragma once

#include "rows/cpu/io.h"

namespace fused_norm::cpu::CPU_CAPABILITY {

// An Io's tile is here one column of the rows, so it gets `turned`, in which each operand's column
// step is the step from row to row.
template <class Op>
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
    if (!cached_) {
      for_each_column([&](const Io& io, float* cached) {
        prefetch(io.starts[Op::kInput]);
        op_.load(io).store(cached);
      });
    }
    cached_ = true;
    return accumulate<Reduction>([&](float* cached) { return map(Tile::load(cached)); });
  }

  // Follows a first `reduce`.
  template <class Reduction, class Map>
  Tile reduce_and_keep(Reduction, Map map) {
    return accumulate<Reduction>([&](float* cached) {
      const Tile tile = map(Tile::load(cached));
      tile.store(cached);
      return tile;
    });
  }
  template <class Map>
  static Tile kept(Map, const Tile& tile) {
    return tile;
  }

  template <class Store>
  void finish(Store store) {
    for_each_column([&](const Io& io, float* cached) {
      prefetch(io.starts[Op::kResult]);
      store(io, Tile::load(cached), op_.request_rest(io));
    });
  }

 private:
  // Later rows of a column: the processor cannot follow so many columns by itself.
  static void prefetch(const std::byte* column) {
    __builtin_prefetch(column + 256);
    __builtin_prefetch(column + 320);
  }

  template <class Visit>
  void for_each_column(Visit visit) const {
    constexpr int kSlots = Op::kQuery;  // indices have no lanes
    const Rows& rows = op_.rows;
    RowStarts starts{};
    for (int slot = 0; slot < kSlots; ++slot) starts[slot] = rows.address(slot, first_);
    for (int64_t column = 0; column < rows.width; ++column) {
      visit(Io{Io::IoBase{{}, turned_, rows.features, first_, starts, 0, count_}},
            cache_ + column * Io::kSize);
      for (int slot = 0; slot < kSlots; ++slot) starts[slot] += rows.column_step[slot];
    }
  }

  // In Row's order, for the same bits: columns a tile apart in sequence, then half onto half.
  template <class Reduction, class Source>
  Tile accumulate(Source source) const {
    const auto width = static_cast<int>(op_.rows.width);
    alignas(Tile) float totals[Io::kSize][Io::kSize];  // tiles would be set to zero first
    int count = std::min<int>(width, Io::kSize);
    for (int i = 0; i < count; ++i) {
      Tile total(Reduction::identity);
      for (int column = i; column < width; column += Io::kSize)
        total = Reduction::add(total, source(cache_ + column * Io::kSize));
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
