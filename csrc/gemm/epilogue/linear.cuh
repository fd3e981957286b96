// What the epilogues of linear layers share: where operands lie, the bias and the store.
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
    return {&arguments_.weights[places_[box].layer], {k_box * kBox, places_[box].column}};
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

template <int kColumns, class T>
class LinearEpilogue : public EpilogueDefaults {
 public:
  using Arguments = LinearArguments;
  using Operands = LinearOperands<kColumns>;
  static constexpr int kTile = kColumns;
  static constexpr bool kOneTile = true;
  static constexpr int kRegisters = 232;

  FN_KERNEL LinearEpilogue(const Arguments& arguments, std::byte* shared, int warp)
      : arguments_(arguments),
        store_(arguments.plan, arguments.gemm.k, shared, warp),
        warp_(warp) {}

  FN_KERNEL void begin(const Task& task) { tile_.first_row = task.first_row + warp_ * kWarpRows; }

  template <class Ring>
  FN_KERNEL void multiply(Ring& mainloop) {
    mainloop.template multiply_as<kBFloat16, true, true>(tile_.values);
  }

  FN_KERNEL void close() const { store_.close(); }

 protected:
  using Part = Accumulator<kTile>;
  static constexpr int kBoxes = kTile / kBox;
  static constexpr bool kBFloat16 = std::is_same_v<T, __nv_bfloat16>;

  FN_KERNEL void add_bias(int tile_first) {
    const Linear& linear = arguments_.gemm;
    if (!linear.has_bias) return;
    uint32_t pairs[kTile / 8];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const auto [index, column] = linear.place(tile_first + box * kBox);
      const Linear::Layer& layer = linear.layer[index];
      const int left = layer.bias == nullptr ? 0 : layer.n - column;
      const std::byte* start = layer.bias + 2 * Part::first_column(column);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        pairs[8 * box + i] = ptx::load<uint32_t>(start + 16 * i, 8 * i < left);
    }
    tile_.each([&](float& x, int e) { x += Packing<T>::unpack(pairs[e / 4], e % 2); });
  }

  // Rounds the thread's elements of one of the tile's boxes, and sends them to their layer's
  // result.
  FN_KERNEL void write(int tile_first, int box) {
    const auto [layer, column] = arguments_.gemm.place(tile_first + box * kBox);
    const float* values = tile_.values + box * Part::kPerBox;
    store_.write([&](int pair) { return Packing<T>::pack(values + 2 * pair); },
                 {&arguments_.results[layer], {column, tile_.first_row}});
  }

  const Arguments& arguments_;
  Part tile_;
  EpilogueStore store_;
  int warp_;
};

}  // namespace fused_norm::cuda
