// The sums over rows whose slices lie in several blocks, which run together and hand each other
// their parts through global memory.
#pragma once

#include "gemm/epilogue/accumulator.cuh"
#include "gemm/sm90/kernels.h"
#include "gemm/sm90/ptx.cuh"
#include "rows/ops/moments.h"

namespace fused_norm::cuda {

// Of half-precision elements and their squares. In float64 no square leaves the range, and the sums
// have enough bits to spare that a variance can be taken from them in one pass.
struct RowSums {
  double values = 0;  // stays 0 for RMSNorm
  double squares = 0;

  // Of a thread's elements of one row, of which only the first `count` may differ from zero.
  // float32 serves unless they are off centre or their squares near its limits.
  template <int kCount, class At>
  static FN_KERNEL RowSums of(At at, int count, bool centered) {
    const auto total = [&](auto reduction) {
      float parts[4] = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) parts[i % 4] = reduction.add(parts[i % 4], at(i));
      return merge_pairwise<Sum, 4>(parts);
    };
    const float squares = total(SumOfSquares{});
    const float values = centered ? total(Sum{}) : 0;
    if (squares >= Range::kLeastVariance && squares <= 1 / Range::kLeastVariance &&
        2 * values * values <= static_cast<float>(count) * squares) [[likely]] {
      return {values, squares};
    }
    RowSums exact;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const double x = at(i);
      exact = exact + RowSums{centered ? x : 0, x * x};
    }
    return exact;
  }

  FN_KERNEL RowSums operator+(const RowSums& other) const {
    return {values + other.values, squares + other.squares};
  }
  FN_KERNEL RowSums of_lane_across(int bit) const {
    return {__shfl_xor_sync(kAllLanes, values, bit), __shfl_xor_sync(kAllLanes, squares, bit)};
  }

  // Taken around a float32 pivot, so that those of a constant row are exactly zero.
  FN_KERNEL Moments<float> moments(int width, double inverse_width, float eps) const {
    const auto pivot = static_cast<float>(values * inverse_width);
    const double excess = fma(-static_cast<double>(width), double{pivot}, values);
    const double mean = excess * inverse_width;
    const double variance =
        fma(-double{pivot}, values + excess, squares) * inverse_width - mean * mean;
    const double spread = (variance < 0 ? 0 : variance) + eps;
    const bool up = spread < Range::kLeastVariance && fabsf(pivot) < Range::kLargestMeanToScaleUp;
    const float scale = spread > 1 / Range::kLeastVariance ? Range::kDown : (up ? Range::kUp : 1);
    const bool off_center = double{pivot} * pivot > spread;
    return {static_cast<float>((off_center ? mean : mean + pivot) * scale),
            static_cast<float>(spread * scale * scale), scale, off_center ? pivot * scale : 0};
  }

 private:
  using Range = SafeRange<float>;
};

// A warp's dealings with the warps that have the other slices of its 16 rows. Of four lanes, the
// even ones speak for a thread's first row and the odd ones for its second.
//
// A slot is empty until its sums arrive. No kernel runs before this one to empty them: each warp
// empties its own, and then greets the others with a random word, which they erase.
class RowExchange {
 public:
  FN_KERNEL RowExchange(const LinearArguments& arguments, int first_row, int slice)
      : norm_(arguments.norm),
        slices_(arguments.plan.slices),
        first_row_(first_row),
        slice_(slice) {}

  FN_KERNEL void empty() const {
    const double nothing = __longlong_as_double(kEmpty);
    if (lane() % 4 < 2) ptx::post(slot(slice_), {nothing, nothing});
  }

  // These two are for the rows of a block's first task.
  FN_KERNEL void greet() const {
    __syncwarp();
    __threadfence();
    if (lane() < slices_) ptx::post(flag(lane(), slice_), norm_.greeting);
  }
  FN_KERNEL bool take_greetings() const {
    uint64_t* own = flag(slice_, min(lane(), slices_ - 1));
    if (__any_sync(kAllLanes, ptx::acquire(own) != norm_.greeting)) return false;
    __syncwarp();
    if (lane() < slices_) ptx::post(own, ~norm_.greeting);
    return true;
  }

  // A thread's parts of its first and its second row.
  FN_KERNEL void post(RowSums own, RowSums other) const {
    if (lane() % 2 == 1) std::swap(own, other);
    own = own + other.of_lane_across(1);
    own = own + own.of_lane_across(2);
    if (lane() % 4 < 2) ptx::post(slot(slice_), {own.values, own.squares});
  }

  // Starts to copy all the slots. A load into registers would hold up the next WGMMAs.
  FN_KERNEL void request(double2* copy) const {
    __syncwarp();
#pragma unroll 1
    for (int slice = lane() / 2 % 2; slice < slices_; slice += 2)
      ptx::poll(copy + slice * kWarpRows + row(), slot(slice));
  }

  // Returns whether that found all slices. Every block adds them in the same order.
  FN_KERNEL bool gather(const double2* copy, RowSums& total) const {
    ptx::finish_copies_to_shared();
    bool missing = false;
#pragma unroll 1
    for (int slice = lane() / 2 % 2; slice < slices_; slice += 2) {
      const double2 part = copy[slice * kWarpRows + row()];
      missing |= is_empty(part.x) | is_empty(part.y);
      total = total + RowSums{part.x, part.y};
    }
    total = total + total.of_lane_across(2);
    return !__any_sync(kAllLanes, missing);
  }

 private:
  static constexpr long long kEmpty = -1;  // a NaN that no float becomes

  static FN_KERNEL int lane() { return ptx::pinned(threadIdx.x) % kWarpSize; }
  static FN_KERNEL int row() { return lane() / 4 + lane() % 2 * 8; }
  static FN_KERNEL bool is_empty(double x) { return __double_as_longlong(x) == kEmpty; }

  FN_KERNEL double2* slot(int slice) const {
    return reinterpret_cast<double2*>(norm_.slots) + int64_t{slice} * norm_.slot_rows +
           (first_row_ + row());
  }
  FN_KERNEL uint64_t* flag(int to, int from) const {
    return norm_.flags + (first_row_ / kWarpRows * slices_ + to) * slices_ + from;
  }

  const SumNorm& norm_;
  int slices_;
  int first_row_;
  int slice_;
};

}  // namespace fused_norm::cuda
