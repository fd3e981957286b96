// From the shortlists of a token's slices to the tokens that are chosen.
#pragma once

#include "gemm/epilogue/candidates.cuh"
#include "gemm/epilogue/head_token.cuh"
#include "gemm/epilogue/merge_lanes.cuh"

namespace fused_norm::cuda {

// The sum over this lane and those before it.
template <class T>
FN_KERNEL T sum_through_lane(T value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T other = __shfl_up_sync(kAllLanes, value, step);
    if (threadIdx.x % kWarpSize >= step) value += other;
  }
  return value;
}

// A warp's view of one token. A lane holds neighbouring slices, or neighbouring logits.
class Choice {
 public:
  static constexpr int kPerLane = Head::kMaxSlices / kWarpSize;

  FN_KERNEL Choice(const Head& head, int token)
      : head_(head), token_(token), temperature_(head, token) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int slice = lane() * kPerLane + i;
      // nvcc 13.0 leaves members that are not spelled out here undefined.
      slices_[i] = slice < head.slices ? head.shortlists[token * head.slices + slice]
                                       : Shortlist{Totals::none(), 0, 0};
    }
#pragma unroll
    for (int draw = 0; draw < Head::kDraws; ++draw)
      random_[draw] = head.randomness == nullptr ? 0 : head.randomness[token * Head::kDraws + draw];
    whole_ = slices_[0].totals;
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) whole_ = whole_.merged(slices_[i].totals, kNaturalRate);
    whole_ = merge_totals<kWarpSize>(whole_, kNaturalRate);
  }

  // starts[slice] is where its list would begin, were they all one.
  FN_KERNEL void put_starts(int (&starts)[Head::kMaxSlices + 1]) const {
    int own = 0;
#pragma unroll
    for (const Shortlist& slice : slices_) own += slice.length;
    int end = sum_through_lane(own) - own;
    if (lane() == 0) starts[0] = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) starts[lane() * kPerLane + i + 1] = end += slices_[i].length;
  }

  FN_KERNEL void draw_from_boxes() const {
    float weights[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const Totals& totals = slices_[i].totals;
      weights[i] = totals.sum * totals.step_to(whole_.maximum, kNaturalRate).factor;
    }
    const int place = token_ * head_.slices + draw(weights, Head::kAmongSlices);
    const int first = head_.shortlists[place].first_column + 2 * lane();
    Candidate pair[2] = {{kMinusInfinity, 0}, {kMinusInfinity, 0}};
    if (whole_.sum > 0) {  // or no box was drawn
      const float2 x = reinterpret_cast<const float2*>(head_.boxes + int64_t{place} * kBox)[lane()];
      pair[0] = {x.x, first};
      pair[1] = {x.y, first + 1};
    }
    put_one_of(pair, Head::kWithinBox);
  }

  // `best` has the k best, in order.
  FN_KERNEL void take_best(const Rank* best) const {
    Candidate pair[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int place = 2 * lane() + i;
      pair[i] = place < head_.k ? candidate_of(best[place]) : Candidate{kMinusInfinity, 0};
      if (head_.randomness == nullptr && place < head_.k) put(token_ * head_.k + place, pair[i]);
    }
    if (head_.randomness != nullptr) put_one_of(pair, Head::kAmongBest);
  }

 private:
  static FN_KERNEL int lane() { return threadIdx.x % kWarpSize; }

  // The first entry at which the running sum passes a uniform share of the whole. It has a positive
  // weight, unless none has.
  template <int kCount>
  FN_KERNEL int draw(const float (&weights)[kCount], Head::Draw which) const {
    double own = 0;
#pragma unroll
    for (const float weight : weights) own += weight;
    const double through = sum_through_lane(own);
    // As in the epilogue, a greedy token takes the first entry that has any weight.
    const double uniform =
        temperature_.greedy ? 0 : static_cast<double>(random_[which]) / (1LL << Head::kRandomBits);
    const double mark = uniform * __shfl_sync(kAllLanes, through, kWarpSize - 1);
    double sum = __shfl_up_sync(kAllLanes, through, 1);
    if (lane() == 0) sum = 0;
    int first = INT_MAX;
    int last = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sum += weights[i];
      if (weights[i] > 0) last = lane() * kCount + i;
      if (weights[i] > 0 && sum > mark) first = min(first, last);
    }
    return min(__reduce_min_sync(kAllLanes, first), __reduce_max_sync(kAllLanes, last));
  }

  FN_KERNEL void put_one_of(const Candidate (&pair)[2], Head::Draw which) const {
    const float top = merge_lanes<Max>(fmaxf(pair[0].logit, pair[1].logit), 1, kWarpSize);
    const float rate = temperature_.unit * kNaturalRate;
    const float weights[2] = {MaximumStep(pair[0].logit, top, rate).factor,
                              MaximumStep(pair[1].logit, top, rate).factor};
    const int drawn = draw(weights, which);
    if (lane() == drawn / 2) put(token_, drawn % 2 == 0 ? pair[0] : pair[1]);
  }

  FN_KERNEL void put(int place, const Candidate& candidate) const {
    const float logit = candidate.logit * temperature_.unit;
    const float shift = shift_for(whole_.maximum);
    const float log_sum = logf(whole_.sum);
    const float log_prob = (logit - shift) - log_sum;
    head_.indices[place] = candidate.column;
    if (head_.log_sums == nullptr) {
      const bool certain = head_.may_be_greedy && temperature_.greedy;
      head_.scores[place] = certain ? log_prob - log_prob : log_prob;  // NaN stays
    } else {
      head_.scores[place] = logit;
      if (head_.randomness != nullptr || place == token_ * head_.k)
        head_.log_sums[token_] = shift + log_sum;
    }
  }

  const Head& head_;
  int token_;
  Temperature temperature_;
  Shortlist slices_[kPerLane];
  int64_t random_[Head::kDraws];
  Totals whole_;
};

// A block finds the k best of one token's lists. Each thread takes one of the candidates that reach
// the bound, and counts those above it. If there are more than threads, the k-th best of the first
// is a better bound for another round.
class ListMerge {
 public:
  static FN_KERNEL void run(const Head& head, int token) {
    __shared__ Shared shared;
    Bounds bounds;
    bounds.request(head, token);
    const Choice choice(head, token);
    if (threadIdx.x < kWarpSize) choice.put_starts(shared.starts);
    Rank least = rank_of(bounds.least(head.k));
    while (true) {
      if (threadIdx.x == 0) shared.count = 0;
      __syncthreads();
      collect(head, token, least, shared);
      __syncthreads();
      const int count = shared.count;
      const int held = min(count, blockDim.x);
      if (threadIdx.x < held) {
        const Rank own = shared.ranks[threadIdx.x];
        int above = 0;
#pragma unroll 8
        for (int i = 0; i < held; ++i) above += shared.ranks[i] > own ? 1 : 0;
        if (above < head.k) shared.best[above] = own;
      }
      __syncthreads();
      if (count == held) break;
      least = shared.best[head.k - 1];
    }
    if (threadIdx.x < kWarpSize) choice.take_best(shared.best);
  }

 private:
  struct Shared {
    alignas(16) Rank ranks[Head::kMaxMergeThreads];
    Rank best[Head::kMaxK];
    int starts[Head::kMaxSlices + 1];
    int count;
  };

  static FN_KERNEL void collect(const Head& head, int token, Rank least, Shared& shared) {
    constexpr int kTogether = 4;  // loads in flight
    const int total = shared.starts[Head::kMaxSlices];
    const Candidate* lists = head.lists + int64_t{token} * head.slices * Head::kListLength;
    for (int first = threadIdx.x; first < total; first += kTogether * blockDim.x) {
      Candidate candidates[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int index = min(first + i * blockDim.x, total - 1);
        int slice = 0;
#pragma unroll
        for (int step = std::bit_floor(uint32_t{Head::kMaxSlices}); step > 0; step /= 2) {
          if (shared.starts[min(slice + step, Head::kMaxSlices)] <= index) slice += step;
        }
        candidates[i] = lists[slice * Head::kListLength + index - shared.starts[slice]];
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const Rank rank = rank_of(candidates[i]);
        if (first + i * blockDim.x >= total || rank < least) continue;
        const int place = atomicAdd(&shared.count, 1);
        if (place < blockDim.x) shared.ranks[place] = rank;
      }
    }
  }
};

}  // namespace fused_norm::cuda
