// The Io for contiguous rows of one dtype that start or end between 16-byte boundaries.
//
// Memory is still accessed in aligned vectors, and neighbouring lanes pass on the bytes that belong
// to each other. Each lane so holds the same columns as in an aligned row, which keeps the bits.
#pragma once

#include "rows/cuda/io/uniform.cuh"

namespace fused_norm::cuda {

template <class T, int kVectors>
struct ShiftedIo : UniformIo<ShiftedIo<T, kVectors>, T, kVectors> {
  using Tile = typename ShiftedIo::UniformIo::Tile;
  static constexpr Access kAccess = Access::kShifted;

  using ShiftedIo::UniformIo::UniformIo;

  struct Raw {
    Words<kVectors> words;
    uint4 spill;  // in lane 0, the vector after the span's last
    int shift;
  };

  FN_KERNEL Raw fetch(int slot, ptx::Route) const {
    const auto [mine, shift, limit, ragged] = reach(slot);
    Raw raw{this->load_vectors(mine, limit),
            ptx::load16(mine + kVectors * this->stride(), this->offset(kVectors) < limit), shift};
    if (ragged > 0) [[unlikely]] {
      const uint4 last = load_start_of_vector(mine + (limit - this->offset(0)), ragged);
#pragma unroll
      for (int k = 0; k < kVectors; ++k) {
        if (this->offset(k) == limit) raw.words.set(k, last);
      }
      if (this->offset(kVectors) == limit) raw.spill = last;
    }
    return raw;
  }

  FN_KERNEL Words<kVectors> stored(Raw raw) const {
    if constexpr (sizeof(T) == 2) drop<2>(raw.shift & 2, raw.words, raw.spill);
    drop<4>(raw.shift & 4, raw.words, raw.spill);
    drop<8>(raw.shift & 8, raw.words, raw.spill);
    return raw.words;
  }

  FN_KERNEL void write(int slot, const Tile& tile) const {
    std::byte* mine = this->address(slot);
    int rest = this->bytes();
    Words<kVectors> words = this->pack(tile);
    if constexpr (sizeof(T) == 2) peel<uint16_t>(mine, rest, words);
    peel<uint32_t>(mine, rest, words);
    peel<uint64_t>(mine, rest, words);
    this->store_vectors(mine, rest, words);

    // What remains is the start of one vector.
    const int ahead = (rest & -kVectorBytes) - this->offset(0);
    uint4 last = words.get(0);
#pragma unroll
    for (int k = 1; k < kVectors; ++k) {
      if (ahead == k * this->stride()) last = words.get(k);
    }
    const bool holds_last = (ahead & (this->stride() - 1)) == 0;
    store_start_of_vector(mine + ahead, holds_last ? rest & (kVectorBytes - 1) : 0, last);
  }

 protected:
  // The aligned vectors that hold an operand's span.
  struct Reach {
    const std::byte* mine;  // this lane's first
    int shift;              // bytes before the span's first column
    int limit;              // the offset at which those end that may be read whole
    int ragged;             // if positive, the bytes that are needed after that
  };

  FN_KERNEL Reach reach(int slot) const {
    const std::byte* mine = this->address(slot);
    const int shift = reinterpret_cast<uintptr_t>(mine) % kVectorBytes;
    mine -= shift;  // stays in the allocation, which is aligned
    const int needed = this->span.count == 0 ? 0 : shift + this->bytes();
    // The last vector may take in the next row's bytes, but none past the tensor's end. Low bits
    // can only match too often, which costs time and no more.
    int limit = (needed + kVectorBytes - 1) & -kVectorBytes;
    const uint32_t after =
        static_cast<uint32_t>(reinterpret_cast<uintptr_t>(mine)) + limit - this->offset(0);
    if (after - this->rows.end[slot] - 1 < kVectorBytes - 1 && limit > needed)
      limit -= kVectorBytes;
    return {mine, shift, limit, needed - limit};
  }

  // Fewer than 16 bytes; the rest is padding of no particular value.
  static FN_KERNEL uint4 load_start_of_vector(const std::byte* start, uint32_t bytes) {
    const auto eight = ptx::load<uint64_t>(start, bytes & 8);
    const auto four = ptx::load<uint32_t>(start + (bytes & 8), bytes & 4);
    const uint32_t two = sizeof(T) == 2 ? ptx::load<uint16_t>(start + (bytes & 12), bytes & 2) : 0;
    const uint32_t next = bytes & 4 ? four : two;
    if ((bytes & 8) == 0) return {next, two, 0, 0};
    return {static_cast<uint32_t>(eight), static_cast<uint32_t>(eight >> 32), next, two};
  }

 private:
  // Where `wanted`, which is the same throughout a span, moves its contents kBytes forward.
  template <int kBytes>
  FN_KERNEL void drop(bool wanted, Words<kVectors>& words, uint4& spill) const {
    if (!__any_sync(kAllLanes, wanted)) return;
    if (this->span.whole_warp) wanted = true;
    const Span& span = this->span;
    const auto moved = [wanted](const uint32_t* w, int i) {
      if (!wanted) return w[i];
      return kBytes == 2 ? __funnelshift_r(w[i], w[i + 1], 16) : w[i + kBytes / 4];
    };
    const uint32_t beyond[6] = {spill.x, spill.y, spill.z, spill.w};
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      uint32_t w[6];
#pragma unroll
      for (int i = 0; i < 4; ++i) w[i] = words.at[4 * k + i];
#pragma unroll
      for (int i = 0; i < (kBytes + 3) / 4; ++i) {
        // The last lane's neighbour is the first lane's next vector.
        const uint32_t next = k + 1 < kVectors ? words.at[4 * ((k + 1) % kVectors) + i] : beyond[i];
        w[4 + i] = __shfl_sync(kAllLanes, span.lane == 0 ? next : w[i], span.lane + 1, span.lanes);
      }
      words.set(k, {moved(w, 0), moved(w, 1), moved(w, 2), moved(w, 3)});
    }
    spill = {moved(beyond, 0), moved(beyond, 1), moved(beyond, 2), moved(beyond, 3)};
  }

  // Stores the span's first Piece on its own if that brings `mine` closer to alignment.
  template <class Piece>
  FN_KERNEL void peel(std::byte*& mine, int& rest, Words<kVectors>& words) const {
    constexpr int kBytes = sizeof(Piece);
    const bool wanted = (reinterpret_cast<uintptr_t>(mine) & kBytes) != 0 && rest >= kBytes;
    const auto first = static_cast<Piece>(uint64_t{words.at[1]} << 32 | words.at[0]);
    ptx::store(mine, first, wanted && this->span.lane == 0);
    uint4 nothing{};
    drop<kBytes>(wanted, words, nothing);
    mine += wanted ? kBytes : 0;
    rest -= wanted ? kBytes : 0;
  }

  static FN_KERNEL void store_start_of_vector(std::byte* start, uint32_t bytes, uint4 v) {
    ptx::store(start, uint64_t{v.y} << 32 | v.x, bytes & 8);
    if (bytes & 8) v = {v.z, v.w};
    ptx::store(start + (bytes & 8), v.x, bytes & 4);
    if constexpr (sizeof(T) == 2) {
      ptx::store(start + (bytes & 12), static_cast<uint16_t>(bytes & 4 ? v.y : v.x), bytes & 2);
    }
  }
};

}  // namespace fused_norm::cuda
