// GemmKind::kRescale, second half. A warp turns some of one row's codes into results, in place.
#pragma once

#include "gemm/epilogue/merge_lanes.cuh"
#include "gemm/epilogue/rescale_format.cuh"
#include "gemm/gemm.h"
#include "gemm/plan/gemm_plan.h"

namespace fused_norm::cuda {

template <class T, bool kLog>
class Rescaler {
 public:
  // Vectors are aligned in memory, so the first and the last of a row may be its own only in part.
  static FN_KERNEL void run(const RescalePass& pass) {
    const uint32_t warp = block_of_rows() * blockDim.y + threadIdx.y;
    const uint32_t row = warp / pass.warps_per_row;
    const uint32_t part = warp % pass.warps_per_row;
    const int64_t row_start = int64_t{row} * pass.n;
    std::byte* start = pass.result + 2 * row_start;
    const int first = (part * kWarpSize * kVectors + threadIdx.x) * kLength - row_start % kLength;
    const auto column = [&](int k) { return first + k * kWarpSize * kLength; };
    const auto whole = [&](int k) { return column(k) >= 0 && column(k) + kLength <= pass.n; };
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    if (row >= pass.rows) return;

    uint4 vectors[kVectors];
#pragma unroll
    for (int k = 0; k < kVectors; ++k)
      vectors[k] = ptx::load16(start + 2 * int64_t{column(k)}, whole(k));
    // Each lane prepares for one of the tiles that the warp's columns can touch.
    const Totals* totals = pass.totals + int64_t{row} * pass.tiles;
    const int first_tile = max(first - static_cast<int>(threadIdx.x) * kLength, 0) / kSliceTile;
    const Totals tile = totals[min(first_tile + threadIdx.x % 8, pass.tiles - 1)];
    const Rescaler rescaler(pass, totals);
    if (part == 0 && threadIdx.x == 0) rescaler.put_statistics(row);
    const float mine = rescaler.correction(tile);
    const auto correction = [&](int at) {
      return __shfl_sync(kAllLanes, mine, static_cast<uint32_t>(at) / kSliceTile - first_tile);
    };
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const float corrections[2] = {correction(column(k)), correction(column(k) + kLength - 1)};
      const int in_first_tile = kSliceTile - (first & (kSliceTile - 1));
      const auto rescaled = [&](uint32_t word, int i) {
        return rescale(ptx::pinned(word), corrections[i < in_first_tile ? 0 : 1],
                       corrections[i + 1 < in_first_tile ? 0 : 1]);
      };
      const uint4 v = vectors[k];
      ptx::store16(start + 2 * int64_t{column(k)},
                   {rescaled(v.x, 0), rescaled(v.y, 2), rescaled(v.z, 4), rescaled(v.w, 6)},
                   whole(k));
    }
    if (part == 0 && pass.n % kLength != 0) rescaler.rescale_ends(start, row_start);
  }

 private:
  static constexpr int kLength = kVectorBytes / 2;
  static constexpr int kVectors = RescalePass::kColumnsPerWarp / kWarpSize / kLength;

  // The last tile of each slice has the totals of the slice.
  FN_KERNEL Rescaler(const RescalePass& pass, const Totals* totals) : pass_(pass), totals_(totals) {
    Totals mine = Totals::none();
    const int step = pass.tiles_per_slice;
    for (int tile = threadIdx.x * step; tile < pass.tiles; tile += kWarpSize * step)
      mine = mine.merged(totals_[min(tile + step, pass.tiles) - 1], kNaturalRate);
    whole_ = merge_totals<kWarpSize>(mine, kNaturalRate);
  }

  static FN_KERNEL UnscaledFormat format() { return {std::is_same_v<T, __half>, kLog}; }

  FN_KERNEL void put_statistics(uint32_t row) const {
    if (pass_.maxima == nullptr) return;
    pass_.maxima[row] = reported_maximum(whole_.maximum, whole_.sum);
    pass_.log_sum_exps[row] = log_sum_exp(whole_.maximum, whole_.sum);
  }

  // What a tile's weights are multiplied by, or its distances are subtracted from.
  FN_KERNEL float correction(const Totals& tile) const {
    const float divisor = divisor_for(whole_.sum, pass_.empty_divisor);
    if (kLog) return (tile.maximum - shift_for(whole_.maximum)) - logf(divisor);
    return tile.step_to(whole_.maximum, kNaturalRate).factor * reciprocal(divisor) *
           (1 / format().scale());
  }

  static FN_KERNEL uint32_t rescale(uint32_t codes, float first, float second) {
    float pair[2] = {first, second};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float value = format().decode(i == 0 ? codes & 0xffff : codes >> 16);
      pair[i] = kLog ? pair[i] - (value - 1) : pair[i] * value;
    }
    return Packing<T>::pack(pair);
  }

  // The columns before the first whole vector and after the last, one to a lane.
  FN_KERNEL void rescale_ends(std::byte* start, int64_t row_start) const {
    const int n = pass_.n;
    const int head = min(static_cast<int>(-row_start & (kLength - 1)), n);
    const int lane = threadIdx.x;
    const int column = lane < head ? lane : n - (n - head) % kLength + (lane - head);
    if (column >= n) return;
    uint16_t& element = reinterpret_cast<uint16_t*>(start)[column];
    element = rescale(element, correction(totals_[column / kSliceTile]), 0);
  }

  const RescalePass& pass_;
  const Totals* totals_;
  Totals whole_;
};

}  // namespace fused_norm::cuda
