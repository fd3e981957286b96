// Linear + residual add + norm. The blocks that share rows run at the same time. Each measures its
// own columns, leaves their moments in global memory, and normalises once it has everyone's.
// Clusters would do for rows of up to 2048 columns, but leave multiprocessors unused.
#pragma once

#include "gemm/epilogue/linear_skip.cuh"
#include "rows/ops/moments.h"

namespace fused_norm::cuda {

// Moments of some of a row's columns. No finite row's leave the range of a double.
struct PartMoments {
  double mean = 0;
  double spread = 0;  // variance + eps

  static FN_KERNEL PartMoments of(const Moments<float>& m) {
    const double unit = m.scale == 1 ? 1 : (m.scale < 1 ? Range::kUp : Range::kDown);
    return {(double{m.mean} + m.pivot) * unit, m.spread * unit * unit};
  }

  // `own` and `added` count the columns of the two.
  FN_KERNEL void merge(const PartMoments& other, int own, int added) {
    const double share = own == 0 ? 1 : added * reciprocal(static_cast<float>(own + added));
    const double distance = other.mean - mean;
    mean += distance * share;
    spread = spread * (1 - share) + (other.spread + distance * distance * (1 - share)) * share;
  }

  FN_KERNEL Moments<float> narrowed() const {
    const bool up = spread < Range::kLeastVariance && fabs(mean) < Range::kLargestMeanToScaleUp;
    const float scale = spread > 1 / Range::kLeastVariance ? Range::kDown : (up ? Range::kUp : 1);
    const auto pivot = static_cast<float>(mean * scale);
    return {static_cast<float>(mean * scale - pivot), static_cast<float>(spread * scale * scale),
            scale, pivot};
  }

 private:
  using Range = SafeRange<float>;
};

template <int kColumns, class T>
class LinearSkipNorm : public SkipEpilogue<LinearSkipNorm<kColumns, T>, kColumns, T> {
  using Base = SkipEpilogue<LinearSkipNorm, kColumns, T>;
  using Part = Accumulator<kColumns>;
  using Shared = LinearEpilogue<LinearSkipNorm, kColumns, T>;
  using Shared::arguments_;
  using Shared::held_;
  using Shared::held_column_;
  using Shared::kBoxes;
  using Shared::kPairs;
  using Shared::step_;
  static constexpr int kGather = 2;  // the step after one for each of a thread's rows

 public:
  static constexpr int kSteps = kGather + 1 + kBoxes;
  using Base::Base;

  FN_KERNEL void step() {
    if (step_ < kGather) {
      measure(step_);
      write_sum(step_++);
    } else if (step_ == kGather) {
      gather();
    } else {
      normalize(step_++ - kGather - 1);
    }
  }

 private:
  // What Measurement needs of a Row.
  struct HeldRow {
    using Real = float;
    using Tile = float;
    static constexpr bool kPeelsUsualCase = false;

    template <class Reduction, class Function>
    FN_KERNEL float reduce(Reduction, Function function) const {
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        // Pinned, or the unpacked row would be kept in registers from one pass to the next.
        const uint32_t pair = ptx::pinned(half == 0 ? pairs[2 * i] : pairs[2 * i + 1]);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const float x = function(fmaf(Packing<T>::unpack(pair, j), scale, -pivot));
          sums[j] = 8 * i < columns ? Reduction::add(sums[j], x) : sums[j];
        }
      }
      return Part::template across_lanes<Sum>(sums[0] + sums[1]);
    }
    static FN_KERNEL bool any(bool condition) { return __any_sync(kAllLanes, condition); }
    FN_KERNEL void rebase(float factor, float step) {
      scale *= factor;
      pivot = pivot * factor + step;
    }

    const uint32_t (&pairs)[kColumns / 4];
    int half;
    int columns;
    float scale = 1;
    float pivot = 0;
  };

  FN_KERNEL int width() const { return arguments_.gemm.layer[0].n; }
  FN_KERNEL int columns_of(int slice) const { return min(width() - slice * kColumns, kColumns); }

  FN_KERNEL double2* slot(int slice, int half) const {
    return reinterpret_cast<double2*>(arguments_.norm.slots) +
           int64_t{slice} * arguments_.norm.slot_rows + this->held_row_ + Part::lane() / 4 +
           8 * half;
  }

  FN_KERNEL void measure(int half) {
    const SumNorm& norm = arguments_.norm;
    const int slice = held_column_ / kColumns;
    HeldRow row{held_, half, columns_of(slice)};
    const float inverse_width = reciprocal(static_cast<float>(row.columns));
    const auto [mean, spread] =
        PartMoments::of(Measurement(row, norm.centered, inverse_width, norm.eps).take());
    if (Part::lane() % 4 == 0) ptx::post(slot(slice, half), {mean, spread});
    request_parameters(0);
    gathered_ = 0;
    moments_ = {};
  }

  FN_KERNEL void write_sum(int half) {
    if (arguments_.gemm.layer[0].result.data == nullptr) return;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      if (box / (kBoxes / 2) == half)
        this->write([&](int i) { return held_[box * kPairs + i]; }, 0, held_column_ + box * kBox);
    }
  }

  // Takes in two more slices, if they have come. Of four lanes, the even ones have the first row
  // and the odd ones the second; the first two have the even slices and the others the odd ones.
  FN_KERNEL void gather() {
    const int slices = arguments_.plan.slices;
    const int slice = gathered_ + Part::lane() / 2 % 2;
    const double2 part = ptx::poll(slot(min(slice, slices - 1), Part::lane() % 2));
    // No NaN that comes from a float has the bits of an empty slot.
    const bool empty = __double_as_longlong(part.x) == -1 || __double_as_longlong(part.y) == -1;
    if (__any_sync(kAllLanes, empty)) return;
#pragma unroll
    for (int i = 0; i < 2; ++i, ++gathered_) {
      const int lane = Part::lane() % 2 + 2 * i;
      const PartMoments next{__shfl_sync(kAllLanes, part.x, lane, 4),
                             __shfl_sync(kAllLanes, part.y, lane, 4)};
      if (gathered_ < slices) moments_.merge(next, gathered_ * kColumns, columns_of(gathered_));
    }
    if (gathered_ >= slices) ++step_;
  }

  // A step or more ahead of their use.
  FN_KERNEL void request_parameters(int box) {
    weight_ = {arguments_.norm.weight, width(), held_column_ + box * kBox};
    bias_ = {arguments_.norm.bias, width(), held_column_ + box * kBox};
  }

  FN_KERNEL void normalize(int box) {
    using Pair = Tile<float, 2>;
    const SumNorm& norm = arguments_.norm;
    const Moments<float> mine = moments_.narrowed();
    const auto of_rows = [](float x) {
      return Pair::generate([&](int half) { return __shfl_sync(kAllLanes, x, half, 4); });
    };
    const Pair scale = of_rows(mine.scale);
    const Pair pivot = of_rows(mine.pivot);
    const Pair mean = of_rows(mine.mean);
    const Pair rstd = of_rows(mine.inverse_deviation());
    Pair weight;
    Pair bias;
    const auto result = [&](int i) {
      const int half = i % 2;
      if (half == 0) {
        weight = weight_[i / 2] + Pair(norm.weight_offset);
        bias = bias_[i / 2];
      }
      const uint32_t pair = this->held_pair(box, i);
      Pair y = Pair::generate([&](int j) {
        const float x = fmaf(Packing<T>::unpack(pair, j), scale.at[half], -pivot.at[half]);
        return (x - mean.at[half]) * rstd.at[half];
      });
      if (norm.rounds_before_weight) y = Packing<T>::round(y);
      y = Pair::generate([&](int j) { return fmaf(y.at[j], weight.at[j], bias.at[j]); });
      return Packing<T>::pack(y.at);
    };
    this->write(result, 1, held_column_ + box * kBox);
    request_parameters(box + 1);
  }

  BoxVector<T> weight_;
  BoxVector<T> bias_;
  PartMoments moments_;  // of the first `gathered_` slices of one of the thread's rows
  int gathered_ = 0;
};

}  // namespace fused_norm::cuda
