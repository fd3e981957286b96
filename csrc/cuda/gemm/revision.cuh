// GemmKind::kDraft, second half. A warp turns some of one row's codes into results, in place.
#pragma once

#include "core/gemm.h"
#include "cuda/gemm/draft_code.cuh"
#include "cuda/team.cuh"
#include "plan/gemm_plan.h"

namespace fused_norm::cuda {

template <class T, bool kLog>
class Reviser {
 public:
  // Vectors are aligned in memory, so the first and the last of a row may be its own only in part.
  static FN_KERNEL void run(const Revision& revision) {
    const uint32_t warp = block_of_rows() * blockDim.y + threadIdx.y;
    const uint32_t row = warp / revision.warps_per_row;
    const uint32_t part = warp % revision.warps_per_row;
    const int64_t row_start = int64_t{row} * revision.n;
    std::byte* start = revision.result + 2 * row_start;
    const int first = (part * kWarpSize * kVectors + threadIdx.x) * kLength - row_start % kLength;
    const auto column = [&](int k) { return first + k * kWarpSize * kLength; };
    const auto whole = [&](int k) { return column(k) >= 0 && column(k) + kLength <= revision.n; };
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    if (row >= revision.rows) return;

    uint4 vectors[kVectors];
#pragma unroll
    for (int k = 0; k < kVectors; ++k)
      vectors[k] = ptx::load16(start + 2 * int64_t{column(k)}, whole(k));
    // Each lane prepares for one of the tiles that the warp's columns can touch.
    const Totals* totals = revision.totals + int64_t{row} * revision.tiles;
    const int first_tile = max(first - static_cast<int>(threadIdx.x) * kLength, 0) / kSweepTile;
    const Totals tile = totals[min(first_tile + threadIdx.x % 8, revision.tiles - 1)];
    const Reviser reviser(revision, totals);
    if (part == 0 && threadIdx.x == 0) reviser.put_statistics(row);
    const float mine = reviser.correction(tile);
    const auto correction = [&](int at) {
      return __shfl_sync(kAllLanes, mine, static_cast<uint32_t>(at) / kSweepTile - first_tile);
    };
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const float corrections[2] = {correction(column(k)), correction(column(k) + kLength - 1)};
      const int in_first_tile = kSweepTile - (first & (kSweepTile - 1));
      const auto revised = [&](uint32_t word, int i) {
        return revise(ptx::pinned(word), corrections[i < in_first_tile ? 0 : 1],
                      corrections[i + 1 < in_first_tile ? 0 : 1]);
      };
      const uint4 v = vectors[k];
      ptx::store16(start + 2 * int64_t{column(k)},
                   {revised(v.x, 0), revised(v.y, 2), revised(v.z, 4), revised(v.w, 6)}, whole(k));
    }
    if (part == 0 && revision.n % kLength != 0) reviser.revise_ends(start, row_start);
  }

 private:
  static constexpr int kLength = kVectorBytes / 2;
  static constexpr int kVectors = Revision::kColumnsPerWarp / kWarpSize / kLength;

  // The last tile of each slice has the totals of the slice.
  FN_KERNEL Reviser(const Revision& revision, const Totals* totals)
      : revision_(revision), totals_(totals) {
    Totals mine = Totals::none();
    const int step = revision.tiles_per_slice;
    for (int tile = threadIdx.x * step; tile < revision.tiles; tile += kWarpSize * step) {
      const Totals slice = totals_[min(tile + step, revision.tiles) - 1];
      const float maximum = fmaxf(mine.maximum, slice.maximum);
      mine = {maximum, mine.sum * factor(mine, maximum) + slice.sum * factor(slice, maximum)};
    }
    whole_.maximum = merge_lanes<Max>(mine.maximum, 1, kWarpSize);
    whole_.sum = merge_lanes<Sum>(mine.sum * factor(mine, whole_.maximum), 1, kWarpSize);
  }

  static FN_KERNEL DraftCode code() {
    return {std::is_same_v<T, __half>, kLog};
  }

  static FN_KERNEL float factor(const Totals& part, float maximum) {
    return __expf(part.maximum - shift_for(maximum));
  }

  FN_KERNEL void put_statistics(uint32_t row) const {
    if (revision_.maxima == nullptr) return;
    revision_.maxima[row] = reported_maximum(whole_.maximum, whole_.sum);
    revision_.log_sum_exps[row] = log_sum_exp(whole_.maximum, whole_.sum);
  }

  // What a tile's weights are multiplied by, or its distances are subtracted from.
  FN_KERNEL float correction(const Totals& tile) const {
    const float divisor = divisor_for(whole_.sum, revision_.empty_divisor);
    if (kLog) return (tile.maximum - shift_for(whole_.maximum)) - logf(divisor);
    return factor(tile, whole_.maximum) * reciprocal(divisor) * (1 / code().scale());
  }

  static FN_KERNEL uint32_t revise(uint32_t codes, float first, float second) {
    float pair[2] = {first, second};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float value = code().decode(i == 0 ? codes & 0xffff : codes >> 16);
      pair[i] = kLog ? pair[i] - (value - 1) : pair[i] * value;
    }
    return Packing<T>::pack(pair);
  }

  // The columns before the first whole vector and after the last, one to a lane.
  FN_KERNEL void revise_ends(std::byte* start, int64_t row_start) const {
    const int n = revision_.n;
    const int head = min(static_cast<int>(-row_start & (kLength - 1)), n);
    const int lane = threadIdx.x;
    const int column = lane < head ? lane : n - (n - head) % kLength + (lane - head);
    if (column >= n) return;
    uint16_t& element = reinterpret_cast<uint16_t*>(start)[column];
    element = revise(element, correction(totals_[column / kSweepTile]), 0);
  }

  const Revision& revision_;
  const Totals* totals_;
  Totals whole_;
};

}  // namespace fused_norm::cuda
