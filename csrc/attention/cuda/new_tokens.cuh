// The attention kernel's prologue: QK-norm and RoPE of the new tokens, and their cache write.
#pragma once

#include "attention/attention.h"
#include "cuda/sm80.cuh"
#include "rows/cuda/team.cuh"

namespace fused_norm::cuda {

// What a block works on.
struct AttentionTask {
  explicit FN_KERNEL AttentionTask(const Attention& a) {
    rank = blockIdx.x % a.cluster;
    batch = blockIdx.x / a.cluster;
    group = blockIdx.y;
    token = blockIdx.z % a.tokens;
    const int first = blockIdx.z / a.tokens * kHeadsPerBlock;
    first_head = group * a.group_size + first;
    heads = min(kHeadsPerBlock, a.group_size - first);
  }

  int rank;  // in the cluster
  int batch;
  int group;
  int token;
  int first_head;
  int heads;
};

// A warp's copy of one head. Of every 32 columns a lane has one, and the one that it turns with.
template <class T, int kWidth>
class Head {
 public:
  // With a `weight` it is normalised.
  FN_KERNEL Head(const Attention& a, const std::byte* source, const std::byte* weight, int batch,
                 int token) {
    const std::byte* cos = a.cos.at(batch, 0, token);
    const std::byte* sin = a.sin.at(batch, 0, token);
    float own[kCount];
    float other[kCount];
    float squares = 0;
    uint32_t bits[kCount][6];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int at = column(i);
      const bool exists = at < a.head_size;
      const bool turns = at < 2 * a.pairs;
      const int partner = at < a.pairs ? at + a.pairs : at - a.pairs;
      bits[i][0] = ptx::load_element<2>(source + 2 * at, exists);
      bits[i][1] = ptx::load_element<2>(source + 2 * partner, turns);
      bits[i][2] = ptx::load_element<2>(weight + 2 * at, exists && weight != nullptr);
      bits[i][3] = ptx::load_element<2>(weight + 2 * partner, turns && weight != nullptr);
      bits[i][4] = ptx::load_element<2>(cos + 2 * min(at, partner), turns);
      bits[i][5] = ptx::load_element<2>(sin + 2 * min(at, partner), turns);
    }
    const auto read = [&](int i, int which) { return Packing<T>::unpack(bits[i][which], 0); };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      own[i] = read(i, 0);
      other[i] = read(i, 1);
      squares = SumOfSquares::add(squares, own[i]);
    }
    if (weight != nullptr) {
      const float mean = merge_lanes<Sum>(squares, 1, kWarpSize) * reciprocal(a.head_size);
      const float rstd = rsqrtf(mean + a.eps);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        own[i] = own[i] * rstd * (read(i, 2) + a.weight_offset);
        other[i] = other[i] * rstd * (read(i, 3) + a.weight_offset);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float sine = column(i) < a.pairs ? -read(i, 5) : read(i, 5);
      values_[i] = column(i) < 2 * a.pairs ? fmaf(other[i], sine, own[i] * read(i, 4)) : own[i];
    }
  }

  // From `size` on, columns up to `width` become zeros.
  FN_KERNEL void store(std::byte* target, int size, int width) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (column(i) < width)
        reinterpret_cast<T*>(target)[column(i)] = T(column(i) < size ? values_[i] : 0.0F);
    }
  }

 private:
  static constexpr int kCount = kWidth / kWarpSize;

  static FN_KERNEL int column(int i) { return i * kWarpSize + threadIdx.x % kWarpSize; }

  float values_[kCount];
};

// Puts the block's queries in shared memory, and in the cache each new token that the block will
// read there. Several blocks may so write the same values. Returns whether a position is invalid.
template <class T, int kWidth>
FN_KERNEL bool take_new_tokens(const Attention& a, const AttentionTask& task, std::byte* queries) {
  const int lane = threadIdx.x % kWarpSize;
  bool invalid = false;
#pragma unroll 1
  for (int job = threadIdx.x / kWarpSize; job < task.heads + a.tokens; job += a.warps) {
    const bool is_query = job < task.heads;
    const int token = is_query ? task.token : job - task.heads;
    const std::byte* value = a.value.at(task.batch, task.group, token);
    uint32_t copied[kWidth / kWarpSize];
#pragma unroll
    for (int i = 0; i < kWidth / kWarpSize; ++i) {
      const int column = i * kWarpSize + lane;
      copied[i] = ptx::load_element<2>(value + 2 * column, !is_query && column < a.head_size);
    }
    auto position = static_cast<int64_t>(
        ptx::load<uint64_t>(reinterpret_cast<const std::byte*>(a.positions + token), !is_query));
    const Head<T, kWidth> head(a,
                               is_query ? a.query.at(task.batch, task.first_head + job, token)
                                        : a.key.at(task.batch, task.group, token),
                               is_query ? a.query_weight : a.key_weight, task.batch, token);
    if (is_query) {
      head.store(queries + job * pitch_of(kWidth), a.head_size, kWidth);
      continue;
    }
    if (position < 0) position += a.length;
    if (position < 0 || position >= a.length) {
      invalid = true;
    } else if (const int slot = position; (slot / kChunkKeys & (a.cluster - 1)) == task.rank) {
      head.store(a.keys.at(task.batch, task.group, slot), a.head_size, a.head_size);
#pragma unroll
      for (int i = 0; i < kWidth / kWarpSize; ++i) {
        const int column = i * kWarpSize + lane;
        ptx::store(a.values.at(task.batch, task.group, slot) + 2 * column,
                   static_cast<uint16_t>(copied[i]), column < a.head_size);
      }
    }
  }
  return __syncthreads_or(invalid) != 0;
}

}  // namespace fused_norm::cuda
