// Merges the results that a cluster's warps have of their parts of the cache.
#pragma once

#include "attention/cuda/inbox.cuh"
#include "attention/cuda/new_tokens.cuh"
#include "core/online_softmax.h"

namespace fused_norm::cuda {

// Heads go in pairs, as a lane of WarpAttention has them. A *slice* is 16 columns, and the blocks
// take the slices in turn. A block's memory has the totals, [pairs, parts], and then the results,
// [parts, pairs, its slices, 8]: each is two columns, 8 apart, of both heads.
template <class T, int kWidth>
class Parts {
 public:
  static constexpr int kSlices = kWidth / 16;

  FN_KERNEL Parts(const Attention& a, const AttentionTask& task, std::byte* memory)
      : a_(a),
        task_(task),
        pairs_((task.heads + 1) / 2),
        slices_((kSlices + a.cluster - 1) >> task.cluster_bits),
        totals_(reinterpret_cast<float4*>(memory)),
        inbox_(a.cluster, jobs() * a.parts * 8 * sizeof(float4) +
                              (jobs() > 0 ? pairs_ * a.parts * sizeof(float4) : 0)) {}

  FN_KERNEL void send(const Totals (&totals)[2], const float (&results)[kSlices][4]) const {
    const int pair = lane_index() % 4;
    if (pair >= pairs_) return;
    float4* first = results_of(task_.part, pair) + lane_index() / 4;
    inbox_.post([&](auto send) {
#pragma unroll
      for (int i = 0; i < kSlices; ++i) {
        send(i & (a_.cluster - 1), first + 8 * (i >> task_.cluster_bits),
             float4{results[i][0], results[i][1], results[i][2], results[i][3]});
      }
      if (lane_index() / 4 < min(a_.cluster, kSlices)) {
        send(lane_index() / 4, totals_ + pair * a_.parts + task_.part,
             float4{totals[0].maximum, totals[0].sum, totals[1].maximum, totals[1].sum});
      }
    });
  }

  // A warp takes one slice of a pair, and the last warps, which may have had no part, go first.
  FN_KERNEL void merge(bool invalid) const {
    inbox_.close();
#pragma unroll 1
    for (int job = kDecodeWarps - 1 - task_.warp; job < jobs(); job += kDecodeWarps) {
      const int pair = job >> (__ffs(slices_) - 1);
      const int slice = job & (slices_ - 1);
      // Each quarter of the lanes stores one of the four values that a lane merges.
      const int quarter = lane_index() / 8;
      const int head = 2 * pair + quarter % 2;
      const int column =
          16 * (slice * a_.cluster + task_.rank) + quarter / 2 * 8 + lane_index() % 8;
      std::byte* target =
          a_.result.at(task_.batch, task_.first_head + head, task_.token) + 2 * column;
      const float4* totals = totals_ + pair * a_.parts + quarter;
      const float4* results = results_of(quarter, pair) + 8 * slice + lane_index() % 8;
      ptx::compute_now(target);
      inbox_.wait();
      const float4 all = merged(totals, results);
      const float pair_of[] = {invalid       ? NAN
                               : quarter < 2 ? (quarter == 0 ? all.x : all.y)
                                             : (quarter == 2 ? all.z : all.w),
                               0};
      ptx::store(target, static_cast<uint16_t>(Packing<T>::pack(pair_of)),
                 head < task_.heads && column < a_.head_size);
    }
  }

 private:
  FN_KERNEL int jobs() const { return task_.rank < kSlices ? pairs_ * slices_ : 0; }

  // Each quarter of the lanes starts at its own part, and takes every fourth.
  FN_KERNEL float4 merged(const float4* totals, const float4* results) const {
    constexpr int kTogether = 4;
    Totals all[2] = {Totals::none(), Totals::none()};
    float sums[2][2] = {};
#pragma unroll 1
    for (int first = 0; first < a_.parts; first += 4 * kTogether) {
      Totals own[2][kTogether];
      float values[2][kTogether][2];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int part = first + 4 * i;
        const bool exists = part + lane_index() / 8 < a_.parts;
        const float4 t = exists ? totals[part] : float4{kMinusInfinity, 0, kMinusInfinity, 0};
        const float4 r = exists ? results[part * pairs_ * slices_ * 8] : float4{0, 0, 0, 0};
        own[0][i] = {t.x, t.y}, values[0][i][0] = r.x, values[0][i][1] = r.z;
        own[1][i] = {t.z, t.w}, values[1][i][0] = r.y, values[1][i][1] = r.w;
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        float top = all[h].maximum;
#pragma unroll
        for (const Totals& each : own[h]) top = fmaxf(top, each.maximum);
        top = merge_lanes<Max>(top, 8, kWarpSize);
        const float kept = all[h].step_to(top, kNaturalRate).factor;
        all[h] = {top, all[h].sum * kept};
        sums[h][0] *= kept;
        sums[h][1] *= kept;
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const float factor = own[h][i].step_to(top, kNaturalRate).factor;
          all[h].sum = fmaf(own[h][i].sum, factor, all[h].sum);
          sums[h][0] = fmaf(values[h][i][0], factor, sums[h][0]);
          sums[h][1] = fmaf(values[h][i][1], factor, sums[h][1]);
        }
      }
    }
    const auto result = [&](int h, int column) {
      const float divisor = divisor_for(merge_lanes<Sum>(all[h].sum, 8, kWarpSize), 1);
      return merge_lanes<Sum>(sums[h][column], 8, kWarpSize) * reciprocal(divisor);
    };
    return {result(0, 0), result(1, 0), result(0, 1), result(1, 1)};
  }

  FN_KERNEL float4* results_of(int part, int pair) const {
    return totals_ + pairs_ * a_.parts + (part * pairs_ + pair) * slices_ * 8;
  }

  const Attention& a_;
  const AttentionTask& task_;
  int pairs_;
  int slices_;  // of a block
  float4* totals_;
  Inbox inbox_;
};

}  // namespace fused_norm::cuda
