// How candidates for a token's k best logits are ranked, bounded and thinned out.
#pragma once

#include "gemm/head.h"
#include "rows/cuda/team.cuh"

namespace fused_norm::cuda {

// Keys are ordered as their logits are, with NaN above every number and one key for both zeros.
// The two lowest stand for no logit, and turn into NaN.
inline constexpr int kNoBound = INT_MIN + 2;

FN_KERNEL int key_of(float logit) {
  const int bits = __float_as_int(logit);
  return logit != logit ? INT_MAX : bits < 0 ? INT_MIN - bits : bits;
}
FN_KERNEL float logit_of(int key) {
  return __int_as_float(key < 0 ? INT_MIN - key : key);
}

// The key, and then the column counted down: the higher rank wins, and no two of a row are equal.
// 0 ranks below them all.
using Rank = unsigned long long;

FN_KERNEL Rank rank_of(int key, uint32_t low = 0) {
  return Rank{static_cast<uint32_t>(key ^ INT_MIN)} << 32 | low;
}
FN_KERNEL Rank rank_of(const Candidate& candidate) {
  return rank_of(key_of(candidate.logit), ~candidate.column);
}
FN_KERNEL int key_of(Rank rank) {
  return static_cast<int>(rank >> 32) ^ INT_MIN;
}
FN_KERNEL Candidate candidate_of(Rank rank) {
  return {logit_of(key_of(rank)), ~static_cast<int>(rank)};
}

// All blocks tell each other how good a token's logits are. Its columns are dealt into at least k
// classes, and each class keeps the largest key that any block has seen. As k different logits
// reach the least of these, nothing below it is among the best. Which block sees what when changes
// only the work, never the result.
//
// A tile has 16 classes, one for each box of each of a row's four lanes, and takes one of up to
// four such sets.
class Bounds {
 public:
  static constexpr int kPerSet = 16;
  static constexpr int kMaxSets = Head::kMaxK / kPerSet;

  static FN_KERNEL int sets(const Head& head) { return ceil_div(head.k, kPerSet); }
  // This lane's four.
  static FN_KERNEL int* classes(const Head& head, int token, int set) {
    return head.bounds + token * Head::kMaxK + set * kPerSet + threadIdx.x % 4 * 4;
  }

  // Starts the loads. A token of -1 has no bounds.
  FN_KERNEL void request(const Head& head, int token) {
#pragma unroll
    for (int set = 0; set < kMaxSets; ++set) {
      int4& v = keys_[set];
      v = {INT_MAX, INT_MAX, INT_MAX, INT_MAX};
      asm volatile(
          "{ .reg .pred p; setp.ne.u32 p, %5, 0;\n"
          "@p ld.relaxed.gpu.global.v4.s32 {%0, %1, %2, %3}, [%4]; }"
          : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
          : "l"(classes(head, token, set)), "r"(uint32_t{token >= 0 && set < sets(head)})
          : "memory");
    }
  }

  // Joining classes, where k leaves some to spare, raises the bound.
  FN_KERNEL int least(int k) const {
    const auto [x, y, z, w] = keys_[0];
    int key = k <= 4   ? max(max(x, y), max(z, w))
              : k <= 8 ? min(max(x, y), max(z, w))
                       : min(min(x, y), min(z, w));
#pragma unroll
    for (int set = 1; set < kMaxSets; ++set)
      key = min(key, min(min(keys_[set].x, keys_[set].y), min(keys_[set].z, keys_[set].w)));
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const int other = __shfl_xor_sync(kAllLanes, key, bit);
      key = k <= bit ? max(key, other) : min(key, other);
    }
    return key;
  }

 private:
  int4 keys_[kMaxSets];
};

// The warp cuts a list of more than k candidates down to its k best, and returns the lowest key of
// these. It bisects on the rank.
FN_KERNEL int keep_best(Candidate* list, int length, int k) {
  constexpr int kPerLane = Head::kListLength / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  __syncwarp();
  Candidate candidates[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) candidates[i] = list[min(i * kWarpSize + lane, length - 1)];
  Rank ranks[kPerLane];
  int lowest = INT_MAX;
  int highest = INT_MIN;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    ranks[i] = i * kWarpSize + lane < length ? rank_of(candidates[i]) : 0;
    lowest = min(lowest, key_of(candidates[i].logit));
    highest = max(highest, key_of(candidates[i].logit));
  }
  Rank low = rank_of(__reduce_min_sync(kAllLanes, lowest));
  Rank high = rank_of(__reduce_max_sync(kAllLanes, highest), ~0U);
  Rank least;
#pragma unroll 1
  while (true) {
    least = low + (high - low) / 2;
    int count = 0;
#pragma unroll
    for (const Rank rank : ranks) count += rank >= least ? 1 : 0;
    count = __reduce_add_sync(kAllLanes, count);
    if (count == k || low >= high) break;
    count > k ? low = least + 1 : high = least - 1;
  }
  __syncwarp();
  lowest = INT_MAX;
#pragma unroll
  for (const Rank rank : ranks) {
    const uint32_t kept = __ballot_sync(kAllLanes, rank >= least);
    if (rank >= least) {
      list[__popc(kept & ((1U << lane) - 1))] = candidate_of(rank);
      lowest = min(lowest, key_of(rank));
    }
    list += __popc(kept);
  }
  __syncwarp();
  return __reduce_min_sync(kAllLanes, lowest);
}

}  // namespace fused_norm::cuda
