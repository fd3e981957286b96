// The Io for many narrow rows that start or end between 16-byte boundaries. Shared memory realigns
// them in fewer instructions than ShiftedIo takes, and a block's results leave it as one slab:
// written row by row, each piece of a sector would cost as much as a whole one and more.
#pragma once

#include <bit>

#include "rows/cuda/io/shifted.cuh"
#include "rows/plan/row_plan.h"

namespace fused_norm::cuda {

// Shared memory holds an inbox for each of two parameters and for each streamed operand of each
// row, and then the slabs. The outputs are dense, and the parameters aligned and the same for all
// rows. A gate counts as the last streamed operand. Others are read as ShiftedIo reads them.
template <class T, int kVectors>
struct StagedIo : ShiftedIo<T, kVectors> {
  using Tile = typename StagedIo::ShiftedIo::Tile;
  static constexpr bool kStages = true;

  using StagedIo::ShiftedIo::read;
  using StagedIo::ShiftedIo::ShiftedIo;
  using StagedIo::ShiftedIo::stored;

  template <class Op>
  FN_KERNEL void open(const Staging& staging) {
    staging_ = staging;
    first_output_ = Op::kResult;
    constexpr int kFirst = std::countr_zero(Op::kParameters.bits);
    first_parameter_ = kFirst;
    if constexpr (Op::kHeavy) {
      gate_ = Op::kGate;
      quantizes_ = this->has(Op::kScale);
    }
  }

  // The block fetches one copy, together with its first streamed operand.
  static FN_KERNEL int request_parameter(int slot) { return slot; }
  template <class Use>
  FN_KERNEL Tile with_parameter(int slot, Use use) const {
    Words<kVectors> words;
#pragma unroll
    for (int k = 0; k < kVectors; ++k)
      words.set(k,
                *reinterpret_cast<const uint4*>(inbox(slot - first_parameter_) + this->offset(k)));
    return use(this->widen(words));
  }

  struct Pending {
    int slot;
    const std::byte* mine;  // this lane's first column
  };

  FN_KERNEL Pending request(int slot) const {
    if (!this->has(slot)) return {};
    const auto [source, shift, limit, ragged] = this->reach(slot);
    std::byte* mine = row_inbox(slot);
#pragma unroll
    for (int k = 0; k <= kVectors; ++k) {
      ptx::copy_to_shared(mine + k * this->stride(), source + k * this->stride(),
                          this->offset(k) < limit);
    }
    if (ragged > 0 && this->span.lane == 0) [[unlikely]] {
      *reinterpret_cast<uint4*>(mine + limit) = this->load_start_of_vector(source + limit, ragged);
    }
    return {slot, mine + shift};
  }

  FN_KERNEL Words<kVectors> stored(Pending pending) const {
    if (pending.slot == 0 && has_parameters()) fetch_parameters();
    ptx::finish_copies_to_shared();
    pending.slot == 0 && has_parameters() ? __syncthreads() : __syncwarp();
    const uint32_t skew = skew_of(pending.mine);
    Words<kVectors> words;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      const auto* w = reinterpret_cast<const uint32_t*>(pending.mine - skew + k * this->stride());
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words.at[4 * k + i] = kHalf ? __funnelshift_r(w[i], w[i + 1], 8 * skew) : w[i];
    }
    return words;
  }
  FN_KERNEL Tile read(Pending pending) const { return this->widen(stored(pending)); }

  FN_KERNEL void expect(int slot) const { request(slot); }
  FN_KERNEL Words<kVectors> claim(int slot) const {
    if (slot != gate_) return stored(this->fetch(slot, ptx::Route::kCached));
    return stored(Pending{slot, row_inbox(slot) + this->reach(slot).shift});
  }
  static FN_KERNEL Words<kVectors> stored(const Words<kVectors>& words) { return words; }
  FN_KERNEL Tile read(const Words<kVectors>& words) const { return this->widen(words); }

  FN_KERNEL void write(int slot, const Tile& tile) const {
    std::byte* mine = slab(slot) + threadIdx.y * row_bytes() + this->offset(0);
    const Words<kVectors> words = this->pack(tile);
    const uint32_t skew = skew_of(mine);
#pragma unroll
    for (int k = 0; k < kVectors; ++k, mine += this->stride()) {
      const uint32_t* w = words.at + 4 * k;
      const int left = this->bytes() - this->offset(k);
      if (left >= kVectorBytes) {
        write_vector(mine, skew, w);
      } else if (left > 0) {
#pragma unroll
        for (int i = 0; i < kVectorBytes - kSize; i += kSize) {
          if (i < ptx::pinned(left)) *reinterpret_cast<Element*>(mine + i) = w[i / 4] >> i % 4 * 8;
        }
      }
    }
  }

  FN_KERNEL void write_quantized(int slot, const Tile& tile) const {
    constexpr int kLength = StagedIo::kLength;
    const auto quantized = quantize<kLength>(this->rows.dtype(slot), tile);
    std::byte* mine = slab(slot) + threadIdx.y * row_bytes(slot) + this->column(0);
#pragma unroll
    for (int k = 0; k < kVectors; ++k, mine += this->span.lanes * kLength) {
      const int left = this->span.count - this->column(k * kLength);
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        if (i < left) mine[i] = static_cast<std::byte>(quantized.at[k] >> 8 * i);
      }
    }
  }

  // Follows the last write. TMA takes a slab's whole vectors, and a few lanes its ends.
  template <int kOutputs>
  FN_KERNEL void close() const {
    ptx::publish_to_tma();
    __syncthreads();
    if (thread() >= kWarpSize) return;
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      const int slot = first_output_ + i;
      if (!this->has(slot)) continue;
      std::byte* target = destination(slot);
      const int bytes = min(blockDim.y, this->rows.count - first_row()) * row_bytes(slot);
      const int head =
          min(static_cast<int>(-reinterpret_cast<uintptr_t>(target) % kVectorBytes), bytes);
      const int body = (bytes - head) & -kVectorBytes;
      if (thread() == 0 && body > 0) ptx::copy_to_global(target + head, slab(slot) + head, body);
      const int at = thread() + (thread() < head ? 0 : body);
      if (at < bytes) target[at] = slab(slot)[at];
    }
    ptx::finish_copies();
  }

 private:
  static constexpr int kSize = sizeof(T);
  static constexpr bool kHalf = kSize == 2;
  using Element = std::conditional_t<kHalf, uint16_t, uint32_t>;

  static FN_KERNEL std::byte* memory() {
    extern __shared__ __align__(128) std::byte staged[];
    return staged;
  }
  FN_KERNEL std::byte* inbox(int index) const { return memory() + index * staging_.inbox_bytes; }
  // This lane's first vector in it.
  FN_KERNEL std::byte* row_inbox(int slot) const {
    const int stream = slot == gate_ ? 1 + this->has(1) : slot;
    return inbox(Staging::kParameters + stream * blockDim.y + threadIdx.y) + this->offset(0);
  }
  static FN_KERNEL int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
  // Bytes past a word's boundary.
  static FN_KERNEL uint32_t skew_of(const std::byte* shared) {
    return kHalf ? ptx::shared_address(shared) & 2 : 0;
  }

  FN_KERNEL bool has_parameters() const { return first_parameter_ < kMaxOperands; }

  // A block has a thread for each vector of the widest row.
  FN_KERNEL void fetch_parameters() const {
    const int whole = row_bytes() & -kVectorBytes;
    const int vector = thread() * kVectorBytes;
    const int element = whole + thread() * kSize;
    uint32_t ends[Staging::kParameters];
#pragma unroll
    for (int i = 0; i < Staging::kParameters; ++i) {
      const bool present = this->has(first_parameter_ + i);
      const std::byte* source = this->rows.operand[first_parameter_ + i].data;
      ptx::copy_to_shared(inbox(i) + vector, source + vector, present && vector < whole);
      ends[i] = ptx::load_element<kSize>(source + element, present && element < row_bytes());
    }
    if (element >= row_bytes()) return;
#pragma unroll
    for (int i = 0; i < Staging::kParameters; ++i)
      *reinterpret_cast<Element*>(inbox(i) + element) = ends[i];
  }

  static FN_KERNEL void write_vector(std::byte* start, uint32_t skew, const uint32_t* w) {
    auto* words = reinterpret_cast<uint32_t*>(start + skew);
#pragma unroll
    for (int i = 0; i < 3; ++i) words[i] = __funnelshift_r(w[i], w[i + 1], 8 * skew);
    if (skew == 0) {
      words[3] = w[3];
    } else {
      reinterpret_cast<uint16_t*>(start)[0] = w[0];
      reinterpret_cast<uint16_t*>(start)[7] = w[3] >> 16;
    }
  }

  static FN_KERNEL uint32_t first_row() { return block_of_rows() * blockDim.y; }
  FN_KERNEL int row_bytes() const { return static_cast<int>(this->rows.width) * kSize; }
  FN_KERNEL int row_bytes(int output) const {
    return output == first_output_ && quantizes_ ? static_cast<int>(this->rows.width) : row_bytes();
  }
  FN_KERNEL std::byte* destination(int slot) const {
    return this->rows.operand[slot].data + uint64_t{first_row()} * row_bytes(slot);
  }
  // It lies between vectors as its destination does.
  FN_KERNEL std::byte* slab(int slot) const {
    return memory() +
           (staging_.first_slab + (slot - first_output_) * staging_.slab_bytes +
            static_cast<uint32_t>(reinterpret_cast<uintptr_t>(destination(slot))) % kVectorBytes);
  }

  Staging staging_;
  bool quantizes_ = false;
  // Slots, known at compile time.
  int first_output_;
  int gate_ = -1;
  int first_parameter_;  // beyond the last if there is none
};

}  // namespace fused_norm::cuda
