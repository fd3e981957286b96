// What the epilogues of GemmKind::kReduce share. A task takes some tokens through one slice of the
// vocabulary, and blocks are persistent.
#pragma once

#include "gemm/epilogue/head_token.cuh"
#include "gemm/epilogue/logits.cuh"
#include "gemm/sm90/kernel.cuh"

namespace fused_norm::cuda {

FN_KERNEL int count_rows(const Head& head) {
  return head.live == nullptr ? head.tokens : __ldcg(&head.live->count);
}

class HeadOperands {
 public:
  FN_KERNEL HeadOperands(const HeadArguments& arguments, const Task&)
      : rows_(count_rows(arguments.head) < arguments.head.tokens ? &arguments.packed
                                                                 : &arguments.maps[Gemm::kA]),
        weight_(&arguments.maps[Gemm::kB]),
        k_major_(arguments.gemm.k_major(Gemm::kB)) {}

  static FN_KERNEL void prefetch_maps(const HeadArguments& arguments) {
    ptx::prefetch_tensor_map(arguments.maps[Gemm::kA]);
    ptx::prefetch_tensor_map(arguments.maps[Gemm::kB]);
  }

  FN_KERNEL Box a(int row, int k_box) const { return {rows_, {k_box * kBox, row}}; }
  FN_KERNEL Box b(int first, int index, int k_box) const {
    const int column = first + index * kBox;
    return {weight_, {k_major_ ? k_box * kBox : column, k_major_ ? column : k_box * kBox}};
  }
  static FN_KERNEL void prefetch(int) {}

 private:
  const CUtensorMap* rows_;
  const CUtensorMap* weight_;
  bool k_major_;
};

template <int kColumns>
struct HeadTraits : EpilogueDefaults {
  using Arguments = HeadArguments;
  using Operands = HeadOperands;
  static constexpr int kTile = kColumns;
  static constexpr bool kPersistent = true;
  static constexpr int kRegisters = 232;

  static FN_KERNEL const TileScheduler& scheduler(const Arguments& arguments) {
    return arguments.head.live == nullptr ? arguments.scheduler : arguments.head.live->scheduler;
  }
};

template <int kColumns>
class HeadEpilogue : public HeadTraits<kColumns> {
 public:
  static constexpr int kTile = kColumns;

  FN_KERNEL HeadEpilogue(const HeadArguments& arguments, std::byte*, int warp)
      : gemm_(arguments.gemm),
        head_(arguments.head),
        logits_(arguments),
        warp_(warp),
        rows_(count_rows(head_)) {}

  FN_KERNEL void begin(const Task& task) {
    logits_.place(task, warp_);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = logits_.row(h);
      tokens_[h] = row >= rows_ ? -1 : rows_ < head_.tokens ? head_.order[row] : row;
      units_[h] = Temperature(head_, max(tokens_[h], 0)).unit;
      totals_[h] = Totals::none();
    }
  }

  template <class Ring>
  FN_KERNEL void multiply(Ring& mainloop) {
    if (is_bfloat16()) {
      multiply_as<true>(mainloop);
    } else {
      multiply_as<false>(mainloop);
    }
  }

  template <class>
  friend class HeadPingPong;

 protected:
  using Part = Logits<kTile, Extras::kNone>;
  static constexpr int kBoxes = kTile / kBox;

  // Whether the warp has any token.
  FN_KERNEL bool exists() const { return logits_.first_row < rows_; }
  FN_KERNEL bool leads(int half) const { return Part::lane() % 4 == 0 && tokens_[half] >= 0; }
  FN_KERNEL Rates rates() const { return {{units_[0] * kNaturalRate, units_[1] * kNaturalRate}}; }
  // Of the vocabulary's entries, in natural units. The sum is this lane's.
  FN_KERNEL Totals totals(int half) const {
    return {totals_[half].maximum * units_[half], totals_[half].sum};
  }

  // From the accumulator to the x of Head: -inf outside the vocabulary.
  FN_KERNEL void make(int tile_first) {
    if (gemm_.has(Gemm::kBias)) add_bias(tile_first);
    if (head_.rounds) is_bfloat16() ? round<__nv_bfloat16>() : round<__half>();
    if (head_.multiplier != 1) logits_.each([&](float& x, int) { x *= head_.multiplier; });
    if (head_.caps) logits_.take_tanh(1);
    logits_.hide_outside(tile_first, false);
  }

  const Gemm& gemm_;
  const Head& head_;
  Part logits_;
  int tokens_[2];  // -1 past the last row
  float units_[2];
  Totals totals_[2];

 private:
  FN_KERNEL bool is_bfloat16() const { return gemm_.batch.dtype(Gemm::kA) == DType::kBFloat16; }

  template <bool kBFloat16, class Ring>
  FN_KERNEL void multiply_as(Ring& mainloop) {
    if (gemm_.k_major(Gemm::kB)) {
      mainloop.template multiply_as<kBFloat16, true, true>(logits_.values);
    } else {
      mainloop.template multiply_as<kBFloat16, true, false>(logits_.values);
    }
  }

  // All rows have the same, so the warp reads each element once and passes it around.
  FN_KERNEL void add_bias(int tile_first) {
    const int lane = Part::lane();
    float own[kBoxes][2];
    visit_narrow(gemm_.batch.dtype(Gemm::kBias), [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < 2 * kBoxes; ++i) {
        const int column = min(tile_first + i / 2 * kBox + 2 * lane + i % 2, gemm_.n - 1);
        own[i / 2][i % 2] = *reinterpret_cast<const T*>(
            gemm_.batch.operand[Gemm::kBias].data + column * gemm_.batch.column_step[Gemm::kBias]);
      }
    });
#pragma unroll
    for (int i = 0; i < kTile / 4; ++i) {
      const float bias = __shfl_sync(kAllLanes, own[i / 16][i % 2], i / 2 % 8 * 4 + lane % 4);
      logits_.values[i / 2 * 4 + i % 2] += bias;
      logits_.values[i / 2 * 4 + i % 2 + 2] += bias;
    }
  }

  template <class T>
  FN_KERNEL void round() {
#pragma unroll
    for (int e = 0; e < kTile / 2; e += 2) {
      const uint32_t pair = Packing<T>::pack(logits_.values + e);
      logits_.values[e] = Packing<T>::unpack(pair, 0);
      logits_.values[e + 1] = Packing<T>::unpack(pair, 1);
    }
  }

  int warp_;
  int rows_;
};

// A warpgroup alone takes all of a task's rows, with an Epilogue for each 64 of them.
template <class Epilogue>
class HeadPingPong : public HeadTraits<kLongSide> {
 public:
  static constexpr bool kPingPong = true;

  FN_KERNEL HeadPingPong(const Arguments& arguments, std::byte* shared, int warp)
      : upper_(arguments, shared, warp % kGroupWarps),
        lower_(arguments, shared, warp % kGroupWarps + kGroupWarps) {}

  FN_KERNEL void begin(const Task& task) {
    upper_.begin(task);
    lower_.begin(task);
  }

  template <class Ring, class Issued>
  FN_KERNEL void multiply(Ring& mainloop, Issued issued) {
    HeadEpilogue<kTile>& upper = upper_;
    HeadEpilogue<kTile>& lower = lower_;
    const auto multiply_as = [&](auto bfloat16) {
      mainloop.template multiply_alone<bfloat16()>(upper.logits_.values, lower.logits_.values,
                                                   upper.gemm_.k_major(Gemm::kB), issued);
    };
    upper.is_bfloat16() ? multiply_as(std::true_type{}) : multiply_as(std::false_type{});
  }

  template <class Ring>
  FN_KERNEL void take_tile(Ring& mainloop, int tile_first, int pass) {
    upper_.take_tile(mainloop, tile_first, pass);
    lower_.take_tile(mainloop, tile_first, pass);
  }

  FN_KERNEL void end_pass(const Task& task, int pass) const {
    upper_.end_pass(task, pass);
    lower_.end_pass(task, pass);
  }

 private:
  Epilogue upper_;
  Epilogue lower_;
};

}  // namespace fused_norm::cuda
