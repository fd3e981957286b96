// Linear + residual add + RMSNorm or LayerNorm. A block holds its tile of the sum while the rows'
// statistics go round, and normalises it under the next tile's WGMMAs.
#pragma once

#include "gemm/epilogue/linear_skip.cuh"
#include "gemm/epilogue/row_sums.cuh"

namespace fused_norm::cuda {

template <int kColumns, class T>
class LinearSkipNorm : public SkipEpilogue<LinearSkipNorm<kColumns, T>, kColumns, T> {
  using Base = SkipEpilogue<LinearSkipNorm, kColumns, T>;
  using Base::arguments_;
  using Base::held_;
  using Base::held_column_;
  using Base::kBoxes;
  using Base::step_;
  using Base::tile_;
  using typename Base::Part;
  // The steps store the sum's boxes, request and gather the statistics, and store the norm's boxes.
  static constexpr int kRequest = kBoxes;
  static constexpr int kGather = kRequest + 1;
  static constexpr int kGreetings = -1;  // the only one under a block's first tile

 public:
  static constexpr int kSteps = kGather + 1 + kBoxes;
  using Base::Base;

  FN_KERNEL void start(const auto&) {
    const TileScheduler& scheduler = arguments_.scheduler;
    const auto exchange_of = [&](uint32_t index) {
      const Task task = scheduler.task(index);
      return RowExchange(arguments_, task.first_row + this->warp_ * kWarpRows, task.slice);
    };
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < scheduler.tasks(); index += gridDim.x)
      exchange_of(index).empty();
    exchange_of(blockIdx.x).greet();
    step_ = kGreetings;
  }

  template <class Ring>
  FN_KERNEL void take_tile(Ring& mainloop, int tile_first, int pass) {
    Base::take_tile(mainloop, tile_first, pass);
    // The norm is that of the rounded sum. Columns past the end are zeros.
    tile_.each([&](float& x, int e) { x = Packing<T>::unpack(held_[e / 2], e % 2); });
    ptx::pin_accumulator(tile_.values);
    const auto sums = [&](int half) {
      return RowSums::of<kColumns / 4>(
          [&](int i) { return tile_.values[i / 2 * 4 + 2 * half + i % 2]; },
          min(width() - tile_first, kColumns) / 4, arguments_.norm.centered);
    };
    exchange(this->held_row_, tile_first).post(sums(0), sums(1));
  }

  // A step that would have to wait is tried again.
  FN_KERNEL void step() {
    if (step_ > kGather) {
      normalize(step_++ - kGather - 1);
    } else if (step_ == kGather) {
      gather();
    } else if (step_ == kRequest) {
      this->store_.close();
      exchange(this->held_row_, held_column_).request(inbox());
      request_parameters(0);
      ++step_;
    } else if (step_ != kGreetings) {
      if (arguments_.gemm.layer[0].result.data != nullptr) this->write_sum(step_);
      ++step_;
    } else if (exchange(tile_.first_row, this->first_column_).take_greetings()) {
      step_ = kSteps;
    }
  }

 private:
  using Pair = Tile<float, 2>;

  FN_KERNEL int width() const { return arguments_.gemm.layer[0].n; }

  FN_KERNEL double2* inbox() const { return reinterpret_cast<double2*>(this->store_.buffers()); }

  FN_KERNEL RowExchange exchange(int first_row, int first_column) const {
    return {arguments_, ptx::pinned(first_row), ptx::pinned(first_column) / kColumns};
  }

  FN_KERNEL void gather() {
    RowSums sums;
    if (!exchange(this->held_row_, held_column_).gather(inbox(), sums)) {
      step_ = kRequest;
      return;
    }
    const Moments<float> moments =
        sums.moments(width(), arguments_.norm.inverse_width, arguments_.norm.eps);
    const float rstd = moments.inverse_deviation();
    const bool upper = Part::lane() / 2 % 2 == 1;
    factor_ = upper ? rstd : moments.scale;
    addend_ = upper ? -moments.mean * rstd : -moments.pivot;
    const SumNorm& norm = arguments_.norm;
    usual_ = __all_sync(kAllLanes, moments.scale == 1 && moments.pivot == 0) &&
             !(norm.rounds_before_weight && norm.bias != nullptr);
    ++step_;
  }

  // A step ahead of their use.
  FN_KERNEL void request_parameters(int box) {
    weight_ = {arguments_.norm.weight, width(), held_column_ + box * kBox};
    bias_ = {arguments_.norm.bias, width(), held_column_ + box * kBox};
  }

  FN_KERNEL void normalize(int box) {
    const SumNorm& norm = arguments_.norm;
    const auto of_lane = [](float x, int lane) { return __shfl_sync(kAllLanes, x, lane, 4); };
    const Pair rstd = Pair::generate([&](int h) { return of_lane(factor_, 2 + h); });
    const Pair shift = Pair::generate([&](int h) { return of_lane(addend_, 2 + h); });
    // A step is short enough only with the options as constants. A row's bits are the same in each.
    const auto transform = [&](auto rebase, auto rounds, auto has_bias) {
      Pair weight;
      Pair bias(0);
      const auto result = [&](int i) {
        const int h = i % 2;
        if (h == 0) weight = weight_.at(i / 2, norm.weight_offset);
        if (h == 0 && has_bias) bias = bias_.at(i / 2);
        const uint32_t pair = this->held_pair(box, i);
        Pair y = Pair::generate([&](int j) {
          return fmaf(rebase(Packing<T>::unpack(pair, j), h), rstd.at[h], shift.at[h]);
        });
        if (rounds) y = Packing<T>::round(y);
        y = Pair::generate([&](int j) { return fmaf(y.at[j], weight.at[j], bias.at[j]); });
        return Packing<T>::pack(y.at);
      };
      this->write(result, 1, held_column_ + box * kBox);
    };
    const auto as_it_is = [](float x, int) { return x; };
    if (!usual_) [[unlikely]] {
      const auto rebase = [&](float x, int h) {
        return fmaf(x, of_lane(factor_, h), of_lane(addend_, h));
      };
      transform(rebase, norm.rounds_before_weight, true);
    } else if (norm.bias != nullptr) {
      transform(as_it_is, false, true);
    } else if (norm.rounds_before_weight) {
      transform(as_it_is, true, false);
    } else {
      transform(as_it_is, false, false);
    }
    request_parameters(box + 1);
  }

  BoxVector<T> weight_;
  BoxVector<T> bias_;
  // Two multiply-adds normalise a row. Of four lanes, the lower two hold the first one of each of
  // their rows, and the upper two the second.
  float factor_ = 0;
  float addend_ = 0;
  bool usual_ = false;  // whether all of the warp's rows can do without the first
};

}  // namespace fused_norm::cuda
