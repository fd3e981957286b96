// The one row kernel, and the two ways in which it holds a row.
#pragma once

#include "core/arithmetic.h"
#include "rows/cuda/kernels.h"
#include "rows/cuda/team.cuh"
#include "rows/cuda/team_across.cuh"
#include "rows/rows.h"

namespace fused_norm::cuda {

template <class Op, class Io, Scope kScope>
class RowBase {
 public:
  using Real = typename Io::Real;
  using Tile = typename Io::Tile;
  using Team = cuda::Team<Real, kScope>;
  static constexpr bool kCompiles = ptx::kHopper || (kScope != Scope::kCluster && !Io::kStages);
  // Launches that wait on latency, and wide unaligned rows, which wait on instruction issue.
  static constexpr bool kPeelsUsualCase =
      (Io::kVectors == 1 && sizeof(Real) == 4) ||
      (Io::kAccess == Access::kShifted && (kScope == Scope::kBlock || kScope == Scope::kCluster));

  FN_KERNEL RowBase(const Op& op, Features features, Team& team)
      : op_(op), features_(features), team_(team), position_(op.rows.locate(Team::row())) {}

  FN_KERNEL bool has(int feature) const { return features_.has(feature); }
  FN_KERNEL const Position& position() const { return position_; }
  FN_KERNEL bool leads() const { return Team::thread() == 0 && Team::has_row(op_.rows.count); }
  template <class Function>
  static FN_KERNEL Real each(Real value, Function function) {
    return function(value);
  }
  static FN_KERNEL Tile exp(const Tile& x) { return Io::exp(x); }
  static FN_KERNEL Tile tanh(const Tile& x) { return Io::tanh(x); }
  static FN_KERNEL Real first(const Tile& x) { return x.at[0]; }
  static FN_KERNEL Tile at_least(const Tile& x, Real low) { return Io::at_least(x, low); }
  FN_KERNEL bool any(bool condition) const { return Team::any(condition); }

  FN_KERNEL float statistic(int slot) const {
    return __uint_as_float(
        ptx::load<uint32_t>(op_.rows.address(slot, position_), Team::has_row(op_.rows.count)));
  }

  // In each column, factor(the number of its group, the group's magnitude in y, whether this is
  // the one call that speaks for the group).
  template <class Result, class Factor>
  static FN_KERNEL Tile per_group(const Io& io, const Tile& y, Result, int size, Factor factor) {
    const auto magnitudes = reduce_groups<Magnitude>(io, y, size);
    const int shift = 31 - __clz(size);
    const auto factors = cuda::Tile<float, Io::kVectors>::generate([&](int k) {
      const int column = io.column(k * Io::kLength);
      return factor((io.span.first + column) >> shift, static_cast<float>(magnitudes.at[k]),
                    (column & (size - 1)) == 0 && column < io.span.count);
    });
    return Tile::generate([&](int i) { return factors.at[i / Io::kLength]; });
  }

 protected:
  static constexpr int kPerThread = Io::kVectors * Io::kLength;

  // This span's part of the team's columns, which begin at `first`; `left` columns remain there.
  FN_KERNEL Io io_at(int64_t first, int left) const {
    const uint32_t before = Team::span() * Team::lanes() * kPerThread;
    const int count = max(min(left - static_cast<int>(before), Team::lanes() * kPerThread), 0);
    return Io(op_.rows, features_,
              Span{position_, first + before, Team::has_row(op_.rows.count) ? count : 0,
                   Team::lanes(), Team::lane(), kScope != Scope::kWarp && kScope != Scope::kAcross,
                   kScope == Scope::kAcross});
  }

  const Op& op_;
  Features features_;
  Team& team_;
  Position position_;
};

// The row is read once and stays in the team's registers.
template <class Op, class Io, Scope kScope>
class ResidentRow : public RowBase<Op, Io, kScope> {
  using Base = RowBase<Op, Io, kScope>;
  using Ahead = decltype(std::declval<Op>().request_rest(std::declval<Io>()));
  // Filling a row's last vector once spares each reduction a test of every element.
  static constexpr bool kPads = Op::kIgnoresMinusInfinity && !Io::kWholeVectors && Io::kVectors > 1;

 public:
  using typename Base::Real;
  using typename Base::Team;
  using typename Base::Tile;

  FN_KERNEL ResidentRow(const Op& op, Features features, Team& team, const Tuning& tuning)
      : Base(op, features, team), io_(this->io_at(0, static_cast<int>(op.rows.width))) {
    if (kScope != Scope::kAcross && tuning.prefetch_rows >= 0 && threadIdx.x == 0)
      prefetch(Team::row() - tuning.prefetch_rows);
    // One vector a thread is the shape of launches that wait on latency. They get all they can
    // done while the previous kernel runs; the others, while their own loads are under way.
    if constexpr (Io::kVectors == 1) {
      team.assemble();
      ptx::wait_for_previous_kernel(io_.addresses());
    } else {
      ptx::wait_for_previous_kernel();
    }
    ptx::let_next_kernel_start();
    if constexpr (kScope == Scope::kCluster && Io::kWholeVectors)
      io_.span.route = ptx::Route::kPastL1;
    if constexpr (Io::kStages) io_.template open<Op>(tuning.staging);
    ahead_ = op.request_rest(io_);
    tile_ = op.load(io_);
    if constexpr (Io::kVectors > 1) team.assemble();
    op.loaded(io_, tile_);
    tile_ = op.prepare(io_, tile_, ahead_);
    if constexpr (kPads) tile_ = io_.end_with_minus_infinity(tile_);
  }

  template <class Reduction, class Map>
  FN_KERNEL Real reduce(Reduction, Map map) {
    Io io = io_;
    if constexpr (kPads) io.span.count = (io.span.count + Io::kLength - 1) & -Io::kLength;
    return this->team_.template reduce<Reduction>(io, map(tile_));
  }

  template <class Reduction, class Map>
  FN_KERNEL Real reduce_and_keep(Reduction reduction, Map map) {
    tile_ = map(tile_);
    return reduce(reduction, [](const Tile& x) { return x; });
  }
  template <class Map>
  static FN_KERNEL Tile kept(Map, const Tile& tile) {
    return tile;
  }

  // `result` takes what `finish` gives a store. From now on, what this returns stands for it.
  template <class Result>
  FN_KERNEL auto keep(Result result) {
    tile_ = result(io_, tile_, ahead_);
    return [](const Io&, const Tile& tile, const Ahead&) { return tile; };
  }
  template <class Result>
  FN_KERNEL Real magnitude(Result) {
    return reduce(Magnitude{}, [](const Tile& x) { return x; });
  }

  FN_KERNEL void rebase(Real scale, Real pivot) { tile_ = tile_ * Tile(scale) - Tile(pivot); }

  template <class Store>
  FN_KERNEL void finish(Store store) {
    store(io_, tile_, ahead_);
    if constexpr (Io::kStages) io_.template close<Op::kOutputs>();
  }

 private:
  // Asks L2 for this block's columns of a row. That is no read, so it may precede the wait.
  FN_KERNEL void prefetch(uint32_t row) const {
    const Rows& rows = this->op_.rows;
    if (row >= rows.count) return;
    const int share = blockDim.x * Base::kPerThread;
    const int first = kScope == Scope::kWarp || kScope == Scope::kBlock ? 0 : blockIdx.y * share;
    const int columns = min(share, static_cast<int>(rows.width) - first);
#pragma unroll
    for (int slot = 0; slot < Op::kStreamedInputs; ++slot) {
      const int size = Io::kElementSize != 0 ? Io::kElementSize : size_of(rows.dtype(slot));
      if (!this->has(slot) || (Io::kElementSize == 0 && rows.column_step[slot] != size)) continue;
      const std::byte* start = rows.address(slot, rows.locate(row), first * size);
      const int skipped =
          Io::kWholeVectors ? 0 : -reinterpret_cast<uintptr_t>(start) % kVectorBytes;
      const int whole = (columns * size - skipped) & -kVectorBytes;
      if (whole > 0) ptx::prefetch_to_l2(start + skipped, whole);
    }
  }

  Io io_;
  Ahead ahead_;
  Tile tile_;
};

// The row is read again for each pass, so it can have any width. The team is a power of two.
template <class Op, class Io, Scope kScope>
class StreamedRow : public RowBase<Op, Io, kScope> {
  using Base = RowBase<Op, Io, kScope>;

 public:
  using typename Base::Real;
  using typename Base::Team;
  using typename Base::Tile;

  FN_KERNEL StreamedRow(const Op& op, Features features, Team& team, const Tuning&)
      : Base(op, features, team) {
    ptx::wait_for_previous_kernel();
    team.assemble();
  }

  template <class Reduction, class Map>
  FN_KERNEL Real reduce(Reduction, Map map) {
    // The upper levels of the tree, kept like the digits of a binary counter.
    Real pending[64];
    int depth = 0;
    uint64_t done = 0;
    for_each_tile([&](const Io& io, const Tile& loaded) {
      Real value = this->team_.template reduce<Reduction>(io, map(values(io, loaded)));
      for (uint64_t carry = done++; carry % 2 == 1; carry /= 2) {
        value = Reduction::merge(pending[--depth], value);
      }
      pending[depth++] = value;
    });
    Real total = pending[--depth];
    while (depth > 0) total = Reduction::merge(pending[--depth], total);
    return total;
  }

  template <class Reduction, class Map>
  FN_KERNEL Real reduce_and_keep(Reduction reduction, Map map) {
    return reduce(reduction, map);
  }
  template <class Map>
  static FN_KERNEL Tile kept(Map map, const Tile& tile) {
    return map(tile);
  }

  template <class Result>
  static FN_KERNEL Result keep(Result result) {
    return result;
  }
  template <class Result>
  FN_KERNEL Real magnitude(Result result) {
    Real largest = 0;
    for_each_tile([&](const Io& io, const Tile& loaded) {
      const Tile y = result(io, values(io, loaded), this->op_.request_rest(io));
      for (const Real part : reduce_vectors<Magnitude>(io, y).at)
        largest = Magnitude::merge(largest, part);
    });
    // As a tile whose every column exists.
    Io whole = this->io_at(0, 0);
    whole.span.count = Team::lanes() * Base::kPerThread;
    return this->team_.template reduce<Magnitude>(whole, Tile(largest));
  }

  FN_KERNEL void rebase(Real scale, Real pivot) {
    scale_ *= scale;
    pivot_ = pivot_ * scale + pivot;
  }

  template <class Store>
  FN_KERNEL void finish(Store store) {
    for_each_tile([&](const Io& io, const Tile& loaded) {
      this->op_.loaded(io, loaded);
      store(io, values(io, loaded), this->op_.request_rest(io));
    });
  }

 private:
  FN_KERNEL Tile values(const Io& io, const Tile& loaded) const {
    return this->op_.prepare(io, loaded, this->op_.request_rest(io)) * Tile(scale_) - Tile(pivot_);
  }

  template <class Visit>
  FN_KERNEL void for_each_tile(Visit visit) {
    const int64_t width = this->op_.rows.width;
    const int64_t step = Team::threads() * Base::kPerThread;
    for (int64_t first = 0; first < width; first += step) {
      const Io io = this->io_at(first, static_cast<int>(min(width - first, step)));
      visit(io, this->op_.load(io));
    }
  }

  Real scale_ = 1;
  Real pivot_ = 0;
};

template <class Op, class Row, uint32_t kKnown, uint32_t kSet, int kRegisters>
__global__ void __maxnreg__(kRegisters)
    row_kernel(const __grid_constant__ Tuning tuning, const __grid_constant__ Op op) {
  if constexpr (Row::kCompiles) {
    __shared__ typename Row::Team::Shared shared;
    typename Row::Team team(shared);
    Row row(op, Specialization{kKnown, kSet}.fold(op.rows.features), team, tuning);
    op.run(row);
  }
}

}  // namespace fused_norm::cuda
