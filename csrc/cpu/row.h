// One row on one thread.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/io.h"

namespace fused_norm::cpu::CPU_CAPABILITY {

// Rows up to this wide are read once and kept on the stack; wider ones are read for each pass.
inline constexpr int kMaxResidentWidth = 32768;

template <class Op, class Io>
class Row {
 public:
  using Real = typename Io::Real;
  using Tile = typename Io::Tile;

  // `cache` has room for kMaxResidentWidth values.
  Row(const Op& op, Features features, uint32_t index, Real* cache)
      : op_(op), features_(features), position_(op.rows.locate(index)), cache_(cache) {
    for (int slot = 0; slot < kFirstStatistic; ++slot) {
      if (has(slot)) starts_[slot] = op.rows.address(slot, position_);
    }
  }

  bool has(int feature) const { return features_.has(feature); }
  const Position& position() const { return position_; }
  static bool leads() { return true; }
  static bool any(bool condition) { return condition; }

  template <class Reduction, class Map>
  Real reduce(Reduction, Map map) {
    if (cached_) return accumulate<Reduction>([&](const Io& io) { return map(from_cache(io)); });
    cached_ = op_.rows.width <= kMaxResidentWidth;
    if (!cached_) {
      return accumulate<Reduction>([&](const Io& io) { return map(rebased(op_.load(io))); });
    }
    return accumulate<Reduction>([&](const Io& io) {
      const Tile tile = op_.load(io);
      op_.loaded(io, tile);
      tile.store(cache_ + io.first);
      return map(tile);
    });
  }

  void rebase(Real scale, Real pivot) {
    scale_ *= scale;
    pivot_ = pivot_ * scale + pivot;
    if (!cached_) return;
    for_each_tile(0, op_.rows.width, [&](const Io& io) {
      (from_cache(io) * Tile(scale) - Tile(pivot)).store(cache_ + io.first);
    });
  }

  template <class Store>
  void finish(Store store) {
    if (cached_) {
      for_each_tile(0, op_.rows.width,
                    [&](const Io& io) { store(io, from_cache(io), op_.request_for_store(io)); });
      return;
    }
    for_each_tile(0, op_.rows.width, [&](const Io& io) {
      const Tile tile = op_.load(io);
      op_.loaded(io, tile);
      store(io, rebased(tile), op_.request_for_store(io));
    });
  }

 private:
  // Each lane adds at most this many values in Real; the blocks' totals are added in double.
  static constexpr int64_t kBlock = 64 * Io::kSize;

  Tile from_cache(const Io& io) const { return Tile::loadu(cache_ + io.first); }
  Tile rebased(const Tile& tile) const { return tile * Tile(scale_) - Tile(pivot_); }

  template <class Visit>
  void for_each_tile(int64_t first, int64_t end, Visit visit) const {
    for (; first + Io::kSize <= end; first += Io::kSize) {
      visit(Io{{}, op_.rows, features_, starts_, first, Io::kSize});
    }
    if (first < end) visit(Io{{}, op_.rows, features_, starts_, first, static_cast<int>(end - first)});
  }

  template <class Reduction, class Source>
  Real accumulate(Source source) const {
    const Tile identity(Reduction::identity);
    double total = Reduction::identity;
    for (int64_t first = 0; first < op_.rows.width; first += kBlock) {
      Tile lanes = identity;
      for_each_tile(first, std::min(first + kBlock, op_.rows.width), [&](const Io& io) {
        const Tile tile = source(io);
        lanes = Reduction::add(lanes, io.count == Io::kSize ? tile : Tile::set(identity, tile, io.count));
      });
      const auto merge = [](const auto& a, const auto& b) { return Reduction::merge(a, b); };
      total = merge(total, double{at::vec::vec_reduce_all<Real>(merge, merge(lanes[0], lanes[1]))});
    }
    return static_cast<Real>(total);
  }

  const Op& op_;
  Features features_;
  Position position_;
  RowStarts starts_;
  Real* cache_;
  bool cached_ = false;
  Real scale_ = 1;
  Real pivot_ = 0;
};

}  // namespace fused_norm::cpu::CPU_CAPABILITY
