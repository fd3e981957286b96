// Linear layers whose results are attention heads, with QK-norm and RoPE.
#pragma once

#include "gemm/epilogue/head_lane.cuh"
#include "gemm/epilogue/linear.cuh"

namespace fused_norm::cuda {

// A warp's rows pass through its buffers eight at a time, which gives each lane whole vectors of
// one head, wherever its pairs lie. The lane then stores those itself.
template <int kColumns, class T>
class LinearHeads : public LinearEpilogue<LinearHeads<kColumns, T>, kColumns, T, kColumns / 8> {
  using Base = LinearEpilogue<LinearHeads, kColumns, T, kColumns / 8>;
  using Base::arguments_;
  using Base::held_;
  using Base::step_;
  using typename Base::Part;
  static constexpr int kVectors = kColumns / 8;  // in a row
  static constexpr int kLanesPerRow = kColumns / AttentionHeads::kLaneColumns;
  static constexpr int kRowsPerStep = kWarpSize / kLanesPerRow;

 public:
  static constexpr int kSteps = kWarpRows / kRowsPerStep;
  using Base::Base;

  template <class Ring>
  FN_KERNEL void take_tile(Ring&, int tile_first, int) {
    this->add_bias();
    stage([&](int vector) { return this->rounded(2 * vector); });
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) held_[vector] = this->rounded(2 * vector + 1);
    this->start_steps(tile_first);
    place_ = arguments_.gemm.place(tile_first + head_in_tile());
    request_tables();
  }

  FN_KERNEL void step() {
    if (step_ == kSteps / 2) stage([&](int vector) { return held_[vector]; });
    const HeadLane<T> lane = head_lane();
    const auto weights = lane.request_weights();
    uint4 vectors[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      vectors[i] = *staged(row_in_warp() % 8, head_in_tile() / 8 + lane.vector(i));
    lane.finish(vectors, tables_, weights);
    const AlignedRows& result = arguments_.gemm.layer[place_.layer].result;
    std::byte* head = result.data + row() * result.step + 2 * int64_t{place_.column};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ptx::store16(head + lane.vector(i) * kVectorBytes, vectors[i], exists());
    if (++step_ < kSteps) request_tables();
  }

 private:
  static FN_KERNEL int column_in_tile() {
    return Part::lane() % kLanesPerRow * AttentionHeads::kLaneColumns;
  }
  FN_KERNEL int head_in_tile() const { return column_in_tile() & -arguments_.heads.size; }
  FN_KERNEL int row_in_warp() const { return step_ * kRowsPerStep + Part::lane() / kLanesPerRow; }
  FN_KERNEL int row() const { return this->held_row_ + row_in_warp(); }
  FN_KERNEL bool exists() const {
    return row() < arguments_.gemm.m && place_.column < arguments_.gemm.layer[place_.layer].n;
  }

  FN_KERNEL HeadLane<T> head_lane() const {
    return {arguments_.heads, arguments_.heads.layer[place_.layer],
            (column_in_tile() - head_in_tile()) / AttentionHeads::kLaneColumns};
  }

  // A step ahead of their use.
  FN_KERNEL void request_tables() {
    const Position position = arguments_.heads.layer[place_.layer].rows.locate(row());
    tables_ = head_lane().request_tables(position, exists());
  }

  // A row's vectors are permuted to spread over the banks.
  FN_KERNEL uint4* staged(int row, int vector) const {
    return reinterpret_cast<uint4*>(this->store_.buffers()) + row * kVectors + (vector ^ row);
  }

  // pair(vector) gives the thread's part of it.
  template <class Pair>
  FN_KERNEL void stage(Pair pair) const {
    __syncwarp();
    const int lane = ptx::pinned(Part::lane());
#pragma unroll
    for (int v = 0; v < kVectors; v += 4) {
      ptx::store_matrices(staged(lane % 8, v % 8 + lane / 8) + v / 8 * 8,
                          {pair(v), pair(v + 1), pair(v + 2), pair(v + 3)});
    }
    __syncwarp();
  }

  Linear::Place place_{};  // of the lane's head
  typename HeadLane<T>::Parameters tables_{};
};

}  // namespace fused_norm::cuda
