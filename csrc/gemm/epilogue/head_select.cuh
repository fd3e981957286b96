// Head::Goal::kSelect. Each token has a list for each slice, which takes the logits that may be
// among its k best. Few are: those above its Bounds and, once the list has run full, above the
// slice's own k-th best.
#pragma once

#include "gemm/epilogue/candidates.cuh"
#include "gemm/epilogue/head.cuh"

namespace fused_norm::cuda {

class Select : public HeadEpilogue<kSliceTile> {
 public:
  using HeadEpilogue::HeadEpilogue;

  FN_KERNEL void begin(const Task& task) {
    HeadEpilogue::begin(task);
    set_ = task.slice % Bounds::sets(head_);
    first_tile_ = true;
#pragma unroll
    for (int h = 0; h < 2; ++h)
      lists_[h] = {tokens_[h] * head_.slices + task.slice, 0,
                   tokens_[h] >= 0 ? kNoBound - 1 : INT_MAX};
  }

  template <class Ring>
  FN_KERNEL void take_tile(Ring&, int tile_first, int) {
    if (!exists()) return;
    make(tile_first);
    float tops[2][kBoxes];
    logits_.each([&](float& x, int e) {
      float& top = tops[Part::half(e)][e / Part::kPerBox];
      top = e % Part::kPerBox == 2 * Part::half(e) ? x : Magnitude::merge(top, x);  // keeps NaN
    });
    int keys[2][kBoxes];
    float maxima[2];
    Bounds bounds[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      int* classes = Bounds::classes(head_, tokens_[h], set_);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        keys[h][box] = key_of(tops[h][box]);
        if (keys[h][box] > lists_[h].floor) atomicMax(classes + box, keys[h][box]);
      }
      maxima[h] = fmaxf(fmaxf(tops[h][0], tops[h][1]), fmaxf(tops[h][2], tops[h][3]));
      bounds[h].request(head_, tokens_[h]);
    }
    if (++set_ == Bounds::sets(head_)) set_ = 0;
    logits_.raise(totals_, maxima, rates());
    logits_.template add_weights<false>(totals_, rates());
    // All blocks start together, so a moment ago the others had told nothing yet.
    if (first_tile_ && Bounds::sets(head_) > 1) {
#pragma unroll
      for (int h = 0; h < 2; ++h) bounds[h].request(head_, tokens_[h]);
    }
    first_tile_ = false;

    uint32_t parts = 0;  // two to a box
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      lists_[h].floor = max(lists_[h].floor, bounds[h].least(head_.k) - 1);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box)
        parts |= keys[h][box] > lists_[h].floor ? 1U << (2 * box + h) : 0;
    }
#pragma unroll 1
    for (uint32_t left = __reduce_or_sync(kAllLanes, parts); left != 0; left &= left - 1) {
      const int part = __ffs(left) - 1;
      float x[kPerPart];
      copy_part(part, x);
      List list = part % 2 == 0 ? lists_[0] : lists_[1];
      append(list, x, Part::first_column(tile_first) + part / 2 * kBox, parts >> part & 1);
      if (part % 2 == 0) lists_[0] = list;
      if (part % 2 == 1) lists_[1] = list;
    }
  }

  FN_KERNEL void end_pass(const Task&, int) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Totals whole = Part::of_four_lanes(totals(h));
      if (leads(h)) head_.shortlists[lists_[h].place] = {whole, lists_[h].length, 0};
    }
  }

 private:
  static constexpr int kPerPart = Part::kPerBox / 2;  // a lane's logits of one row of one box

  // The same in a row's four lanes.
  struct List {
    int place;
    int length;
    int floor;  // only greater keys are wanted
  };

  FN_KERNEL Candidate* entries(int place) const {
    return head_.lists + int64_t{place} * Head::kListLength;
  }

  // `append` is too long to repeat for each part.
  FN_KERNEL void copy_part(int part, float (&x)[kPerPart]) const {
    with_constant<2 * kBoxes>(part, [&](int index) {
      const float* box = logits_.values + index / 2 * Part::kPerBox + index % 2 * 2;
#pragma unroll
      for (int i = 0; i < kPerPart; ++i) ptx::move(x[i], box[i / 2 * 4 + i % 2]);
    });
  }

  // Boxes come in the order of their columns, so what ties with a list's k-th best has lost.
  FN_KERNEL void append(List& list, const float (&x)[kPerPart], int first, bool any) const {
    const int lane = Part::lane();
    const float floor = logit_of(list.floor);
    uint32_t wanted = 0;
#pragma unroll
    for (int i = 0; i < kPerPart; ++i) wanted |= x[i] <= floor ? 0 : 1U << i;
    if (!any) wanted = 0;
    const int count = __popc(wanted);
    const int neighbour = __shfl_xor_sync(kAllLanes, count, 1);
    const int other_pair = __shfl_xor_sync(kAllLanes, count + neighbour, 2);
    const int added = count + neighbour + other_pair;
    const bool overflows = lane % 4 == 0 && list.length + added > Head::kListLength;
#pragma unroll 1
    for (uint32_t full = __ballot_sync(kAllLanes, overflows); full != 0; full &= full - 1) {
      const int owner = __ffs(full) - 1;
      const int lowest = keep_best(entries(__shfl_sync(kAllLanes, list.place, owner)),
                                   __shfl_sync(kAllLanes, list.length, owner), head_.k);
      if (lane / 4 == owner / 4) list = {list.place, head_.k, max(list.floor, lowest)};
    }
    Candidate* next = entries(list.place) + list.length + (lane % 2 == 1 ? neighbour : 0) +
                      (lane % 4 >= 2 ? other_pair : 0);
    list.length += added;
#pragma unroll
    for (int i = 0; i < kPerPart; ++i) {
      if ((wanted >> i & 1) != 0) *next++ = {x[i], first + i / 2 * 8 + i % 2};
    }
  }

  List lists_[2];
  int set_;  // of Bounds, for the next tile
  bool first_tile_;
};

}  // namespace fused_norm::cuda
