// What the epilogues of linear layers share: where operands lie, the bias, and when they work.
#pragma once

#include "gemm/epilogue/accumulator.cuh"
#include "gemm/epilogue/store.cuh"
#include "gemm/sm90/kernel.cuh"

namespace fused_norm::cuda {

template <int kTile>
class LinearOperands {
 public:
  FN_KERNEL LinearOperands(const LinearArguments& arguments, const Task& task)
      : arguments_(arguments), first_row_(task.first_row) {
#pragma unroll
    for (int box = 0; box < kTile / kBox; ++box)
      places_[box] = arguments.gemm.place(task.first_column + box * kBox);
  }

  static FN_KERNEL void prefetch_maps(const LinearArguments& arguments) {
    ptx::prefetch_tensor_map(arguments.input);
    for (int i = 0; i < arguments.gemm.layers; ++i) ptx::prefetch_tensor_map(arguments.weights[i]);
  }

  FN_KERNEL Box a(int row, int k_box) const { return {&arguments_.input, {k_box * kBox, row}}; }
  FN_KERNEL Box b(int, int box, int k_box) const {
    const auto [layer, column] = places_[box];
    const bool along_n = arguments_.gemm.weights_along_n;
    return {&arguments_.weights[layer],
            {along_n ? column : k_box * kBox, along_n ? k_box * kBox : column}};
  }

  // All blocks reach their epilogues together, and would wait there for memory. So each of a tile's
  // last stages but three asks L2 for one box of the skip.
  FN_KERNEL void prefetch(int k_box) const {
    const int box = ceil_div(arguments_.gemm.k, kBox) - 4 - k_box;
    if (arguments_.gemm.skip.data == nullptr || box < 0 || box >= 2 * kTile / kBox) return;
    ptx::prefetch_box(arguments_.skip, places_[0].column + box / 2 * kBox,
                      first_row_ + box % 2 * kBox);
  }

 private:
  const LinearArguments& arguments_;
  int first_row_;
  Linear::Place places_[kTile / kBox];
};

// A box's part of a bias or a norm's parameter. Each lane holds one pair, to spare registers.
template <class T>
class BoxVector {
 public:
  BoxVector() = default;
  // Zeros, if `vector` is null or ends before.
  FN_KERNEL BoxVector(const std::byte* vector, int size, int column) {
    column += threadIdx.x % kWarpSize * 2;
    pair_ = ptx::load<uint32_t>(vector + 2 * int64_t{column}, vector != nullptr && column < size);
  }

  // The thread's two elements of the i-th 8 columns.
  FN_KERNEL Tile<float, 2> operator[](int i) const {
    const uint32_t pair = of_quad(pair_, i);
    return Tile<float, 2>::generate([&](int j) { return Packing<T>::unpack(pair, j); });
  }

  // The same plus `offset`, in fewer instructions if all eight are wanted at once.
  FN_KERNEL Tile<float, 2> at(int i, float offset = -0.0F) const {
    return Tile<float, 2>::generate([&](int j) {
      return __uint_as_float(of_quad(__float_as_uint(Packing<T>::unpack(pair_, j) + offset), i));
    });
  }

 private:
  // Lane 4 * i + lane % 4's word. The segment mask keeps the two low bits, which spares a register.
  static FN_KERNEL uint32_t of_quad(uint32_t word, int i) {
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, 0x31f, 0xffffffff;"
                 : "=r"(word)
                 : "r"(word), "r"(4 * i));
    return word;
  }

  uint32_t pair_ = 0;
};

// The tensor cores idle while take_tile runs, so it ends by rounding the tile and holding it in
// registers. `Self::step()` stores it piece by piece, each under a stage of the next tile's WGMMAs,
// and counts `step_` up to Self::kSteps. Only a step of up to about 250 instructions is hidden: a
// longer one stalls its warpgroup, and such work is quicker in take_tile.
template <class Self, int kColumns, class T>
class LinearEpilogue : public EpilogueDefaults {
 public:
  using Arguments = LinearArguments;
  using Operands = LinearOperands<kColumns>;
  static constexpr int kTile = kColumns;
  static constexpr bool kOneTile = true;
  static constexpr int kRegisters = 232;
  static constexpr bool kEarlyBias = true;  // or take_tile requests it

  FN_KERNEL LinearEpilogue(const Arguments& arguments, std::byte* shared, int warp)
      : arguments_(arguments),
        store_(arguments.plan, arguments.gemm.k, shared, warp),
        warp_(warp),
        step_(Self::kSteps) {}

  FN_KERNEL void begin(const Task& task) {
    tile_.first_row = task.first_row + warp_ * kWarpRows;
    first_column_ = task.first_column;
  }

  template <class Ring>
  FN_KERNEL void multiply(Ring& mainloop) {
    // A warpgroup needs a few stages to catch up after a step, and the other must meanwhile keep
    // the tensor cores busy. So the steps are spread over the tile, and the warpgroups take turns.
    const int period =
        max(static_cast<uint32_t>(arguments_.gemm.k) / (kBox * (Self::kSteps + 1)), 1U);
    int next = warp_ / 4 * (period / 2);
    const auto meanwhile = [&](int k_box) {
      if (Self::kEarlyBias && k_box == 0 && arguments_.gemm.has_bias) request_bias();
      if (k_box < next || step_ == Self::kSteps) return;
      next += period;
      static_cast<Self*>(this)->step();
    };
    mainloop.template multiply_as<kBFloat16, true, true>(tile_.values, meanwhile,
                                                         arguments_.gemm.weights_along_n);
    finish_steps();
  }

  FN_KERNEL void close() {
    finish_steps();
    store_.close();
  }

 protected:
  using Part = Accumulator<kTile>;
  static constexpr int kBoxes = kTile / kBox;
  static constexpr int kPairs = Part::kPerBox / 2;  // a thread's, in a box
  static constexpr bool kBFloat16 = std::is_same_v<T, __nv_bfloat16>;

  FN_KERNEL void add_bias() {
    if (!arguments_.gemm.has_bias) return;
#pragma unroll
    for (int i = 0; i < kTile / 8; ++i) {
      const Tile<float, 2> bias = biases_[i / 8][i % 8];
#pragma unroll
      for (int j = 0; j < 4; ++j) tile_.values[4 * i + j] += bias.at[j % 2];
    }
  }

  FN_KERNEL void hold_tile(int tile_first) {
#pragma unroll
    for (int i = 0; i < kTile / 4; ++i) held_[i] = Packing<T>::pack(tile_.values + 2 * i);
    held_row_ = tile_.first_row;
    held_column_ = tile_first;
    step_ = 0;
  }

  // Registers have no run-time index.
  FN_KERNEL uint32_t held_pair(int box, int i) const {
    uint32_t pair = held_[i];
#pragma unroll
    for (int b = 1; b < kBoxes; ++b) pair = box == b ? ptx::pinned(held_[b * kPairs + i]) : pair;
    return pair;
  }

  // pair(i) gives the thread's i-th of the box at `column`.
  template <class Pair>
  FN_KERNEL void write(Pair pair, int result, int column) {
    store_.write(pair, {&arguments_.results[result], {column, held_row_}});
  }

  const Arguments& arguments_;
  Part tile_;
  uint32_t held_[kTile / 4] = {};  // the last tile's pairs
  EpilogueStore store_;
  int warp_;
  int first_column_ = 0;
  int held_row_ = 0;
  int held_column_ = 0;
  int step_;
  BoxVector<T> biases_[kBoxes];

 private:
  FN_KERNEL void finish_steps() {
#pragma unroll 1
    while (step_ < Self::kSteps) static_cast<Self*>(this)->step();
  }

  FN_KERNEL void request_bias() {
    const Linear& linear = arguments_.gemm;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const auto [index, column] = linear.place(ptx::pinned(first_column_) + box * kBox);
      biases_[box] = {linear.layer[index].bias, linear.layer[index].n, column};
    }
  }
};

}  // namespace fused_norm::cuda
