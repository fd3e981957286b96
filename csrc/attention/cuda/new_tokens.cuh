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

// A lane's few neighbouring columns of a head.
template <class T, int kWidth>
class Columns {
 public:
  static constexpr int kCount = kWidth / kWarpSize;
  using Values = Tile<float, kCount>;

  static FN_KERNEL int first() { return threadIdx.x % kWarpSize * kCount; }

  // Zeros unless `wanted`.
  FN_KERNEL Columns(const std::byte* row, int column, bool wanted) {
    if constexpr (kCount == 8) {
      bits_ = ptx::load16(row + 2 * column, wanted);
    } else {
      bits_ = ptx::load<Bits>(row + 2 * column, wanted);
    }
  }
  explicit FN_KERNEL Columns(const Values& values) {
    uint32_t words[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) words[i] = Packing<T>::pack(values.at + 2 * i);
    memcpy(&bits_, words, sizeof(bits_));
  }

  FN_KERNEL Values values() const {
    uint32_t words[kCount / 2];
    memcpy(words, &bits_, sizeof(bits_));
    return Values::generate([&](int i) { return Packing<T>::unpack(words[i / 2], i % 2); });
  }
  FN_KERNEL void store(std::byte* row) const {
    *reinterpret_cast<Bits*>(row + 2 * first()) = bits_;
  }

 private:
  using Bits =
      std::conditional_t<kCount == 8, uint4, std::conditional_t<kCount == 4, uint64_t, uint32_t>>;
  Bits bits_;
};

// A warp turns one head, after normalising it if there is a `weight`. Beyond its size are zeros.
template <class Part>
FN_KERNEL Part turned_head(const Attention& a, const std::byte* source, const std::byte* weight,
                           int batch, int token) {
  using Values = typename Part::Values;
  const int at = Part::first();
  const bool exists = at < a.head_size;
  const bool turns = at < 2 * a.pairs;
  const int partner = at < a.pairs ? at + a.pairs : at - a.pairs;
  const Part own(source, at, exists);
  const Part other(source, partner, turns);
  const Part own_weight(weight, at, exists && weight != nullptr);
  const Part other_weight(weight, partner, turns && weight != nullptr);
  const Part cos(a.cos.at(batch, 0, token), min(at, partner), turns);
  const Part sin(a.sin.at(batch, 0, token), min(at, partner), turns);
  Values x = own.values();
  Values y = other.values();
  if (weight != nullptr) {
    float squares = 0;
#pragma unroll
    for (const float value : x.at) squares = SumOfSquares::add(squares, value);
    const float mean = merge_lanes<Sum>(squares, 1, kWarpSize) * reciprocal(a.head_size);
    const Values rstd(exists ? rsqrtf(mean + a.eps) : 0);
    x = x * rstd * (own_weight.values() + Values(a.weight_offset));
    y = y * rstd * (other_weight.values() + Values(a.weight_offset));
  }
  if (turns) x = x * cos.values() + y * sin.values() * Values(at < a.pairs ? -1 : 1);
  return Part(x);
}

// Puts the block's queries in shared memory, and in the cache each new token that the block will
// read there. Several blocks may so write the same values. Returns whether a position is invalid.
template <class T, int kWidth>
FN_KERNEL bool take_new_tokens(const Attention& a, const AttentionTask& task, std::byte* queries) {
  using Part = Columns<T, kWidth>;
  const bool exists = Part::first() < a.head_size;
  bool invalid = false;
#pragma unroll 1
  for (int job = threadIdx.x / kWarpSize; job < task.heads + a.tokens; job += a.warps) {
    const bool is_query = job < task.heads;
    const int token = is_query ? task.token : job - task.heads;
    const Part value(a.value.at(task.batch, task.group, token), Part::first(), exists && !is_query);
    auto position = static_cast<int64_t>(
        ptx::load<uint64_t>(reinterpret_cast<const std::byte*>(a.positions + token), !is_query));
    const Part head =
        turned_head<Part>(a,
                          is_query ? a.query.at(task.batch, task.first_head + job, token)
                                   : a.key.at(task.batch, task.group, token),
                          is_query ? a.query_weight : a.key_weight, task.batch, token);
    if (is_query) {
      head.store(queries + job * pitch_of(kWidth));
      continue;
    }
    if (position < 0) position += a.length;
    if (position < 0 || position >= a.length) {
      invalid = true;
    } else if (const int slot = position;
               exists && (slot / kChunkKeys & (a.cluster - 1)) == task.rank) {
      head.store(a.keys.at(task.batch, task.group, slot));
      value.store(a.values.at(task.batch, task.group, slot));
    }
  }
  return __syncthreads_or(invalid) != 0;
}

}  // namespace fused_norm::cuda
