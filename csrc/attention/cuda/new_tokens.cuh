// The attention kernel's prologue: QK-norm and RoPE of the new tokens, and their cache write.
#pragma once

#include "attention/attention.h"
#include "cuda/sm80.cuh"
#include "rows/cuda/team.cuh"

namespace fused_norm::cuda {

struct Chunk {
  int first;      // key
  uint32_t kept;  // a bit for each key; 0 after the last chunk
};

// What a warp and its block work on.
struct AttentionTask {
  explicit FN_KERNEL AttentionTask(const Attention& a) {
    rank = blockIdx.x & (a.cluster - 1);
    cluster_bits = __ffs(a.cluster) - 1;
    batch = blockIdx.x >> cluster_bits;
    warp = warp_index();
    part = warp * a.cluster + rank;
    group = blockIdx.y;
    token = blockIdx.z % a.tokens;
    const int first = blockIdx.z / a.tokens * kHeadsPerBlock;
    first_head = group * a.group_size + first;
    heads = min(kHeadsPerBlock, a.group_size - first);
  }

  int cluster_bits;  // the exponent of its size
  int rank;          // in the cluster
  int warp;
  int part;  // the warp's, if it is less than their number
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

  static FN_KERNEL int first() { return lane_index() * kCount; }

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
  static FN_KERNEL void copy(std::byte* to, const std::byte* from) {
    *reinterpret_cast<Bits*>(to + 2 * first()) = *reinterpret_cast<const Bits*>(from + 2 * first());
  }

 private:
  using Bits =
      std::conditional_t<kCount == 8, uint4, std::conditional_t<kCount == 4, uint64_t, uint32_t>>;
  Bits bits_;
};

// A query head, or a new token's key and value, which one warp prepares. The last warps take these
// jobs, as the first have chunks to request.
struct HeadJob {
  FN_KERNEL HeadJob(const Attention& a, const AttentionTask& task, int index) : index(index) {
    const bool is_query = index < task.heads;
    const int token = is_query ? task.token : index - task.heads;
    source = is_query ? a.query.at(task.batch, task.first_head + index, token)
                      : a.key.at(task.batch, task.group, token);
    value = a.value.at(task.batch, task.group, token);
    cos = a.cos.at(task.batch, 0, token);
    sin = a.sin.at(task.batch, 0, token);
    ptx::compute_now(source, value, cos, sin);
  }

  int index;
  const std::byte* source;
  const std::byte* value;
  const std::byte* cos;
  const std::byte* sin;
};

// A warp turns one head, after normalising it if there is a `weight`. Beyond its size are zeros.
template <class Part>
FN_KERNEL Part turned_head(const Attention& a, const HeadJob& job, const std::byte* weight) {
  using Values = typename Part::Values;
  const int at = Part::first();
  const bool exists = at < a.head_size;
  const bool turns = at < 2 * a.pairs;
  const int partner = at < a.pairs ? at + a.pairs : at - a.pairs;
  const Part own(job.source, at, exists);
  const Part other(job.source, partner, turns);
  const Part own_weight(weight, at, exists && weight != nullptr);
  const Part other_weight(weight, partner, turns && weight != nullptr);
  const Part cos(job.cos, min(at, partner), turns);
  const Part sin(job.sin, min(at, partner), turns);
  Values x = own.values();
  Values y = other.values();
  if (weight != nullptr) {
    float squares = 0;
#pragma unroll
    for (const float value : x.at) squares = SumOfSquares::add(squares, value);
    const float mean = merge_lanes<Sum>(squares, 1, kWarpSize) * a.inverse_head_size;
    const Values rstd(exists ? rsqrtf(mean + a.eps) : 0);
    x = x * rstd * (own_weight.values() + Values(a.weight_offset));
    y = y * rstd * (other_weight.values() + Values(a.weight_offset));
  }
  if (turns) x = x * cos.values() + y * sin.values() * Values(at < a.pairs ? -1 : 1);
  return Part(x);
}

// The new tokens, in shared memory. The cache is read before they are written to it, so a warp
// whose chunk has their slots takes them from here.
template <class T, int kWidth>
class NewTokens {
 public:
  FN_KERNEL NewTokens(const Attention& a, std::byte* rows, int* slots)
      : a_(a), rows_(rows), slots_(slots) {}

  // Returns whether a position is invalid. The warp's `first` job is apart from the loop, whose
  // preparations would delay it.
  FN_KERNEL bool take(const AttentionTask& task, const HeadJob& first) {
    const int jobs = task.heads + a_.tokens;
    bool invalid = first.index < jobs && !prepare(task, first);
#pragma unroll 1
    for (int index = first.index + kDecodeWarps; index < jobs; index += kDecodeWarps)
      invalid |= !prepare(task, HeadJob(a_, task, index));
    invalid = __syncthreads_or(invalid) != 0;
    slot_ = lane_index() < a_.tokens ? slots_[lane_index()] : -1;
    return invalid;
  }

  // A bit for each token that the chunk has, and keeps.
  FN_KERNEL uint32_t among(const Chunk& chunk) const {
    const uint32_t key = slot_ - chunk.first;
    return __ballot_sync(kAllLanes, key < kChunkKeys && (chunk.kept >> key & 1) != 0);
  }

  // Copies the keys or the values of those `tokens` to their places among a chunk's `rows`.
  FN_KERNEL void insert(uint32_t tokens, std::byte* rows, bool values) const {
#pragma unroll 1
    for (; tokens != 0; tokens &= tokens - 1) {
      const int token = __ffs(tokens) - 1;
      Part::copy(rows + (slots_[token] & (kChunkKeys - 1)) * kPitch, row(token, values));
      __syncwarp();
    }
  }

 private:
  using Part = Columns<T, kWidth>;
  static constexpr int kPitch = pitch_of(kWidth);

  // Returns false for a position outside the cache.
  FN_KERNEL bool prepare(const AttentionTask& task, const HeadJob& job) const {
    const int token = job.index - task.heads;
    const bool is_query = token < 0;
    const bool exists = Part::first() < a_.head_size;
    const Part value(job.value, Part::first(), exists && !is_query);
    auto position = static_cast<int64_t>(
        ptx::load<uint64_t>(reinterpret_cast<const std::byte*>(a_.positions + token), !is_query));
    const Part head = turned_head<Part>(a_, job, is_query ? a_.query_weight : a_.key_weight);
    head.store(is_query ? rows_ + job.index * kPitch : row(token, false));
    if (is_query) return true;
    value.store(row(token, true));
    if (position < 0) position += a_.length;
    const bool inside = position >= 0 && position < a_.length;
    const int slot = inside ? static_cast<int>(position) : -1;
    if (lane_index() == 0) slots_[token] = slot;
    if (exists && inside && task.rank == 0 && blockIdx.z == 0) {
      head.store(a_.keys.at(task.batch, task.group, slot));
      value.store(a_.values.at(task.batch, task.group, slot));
    }
    return inside;
  }

  FN_KERNEL std::byte* row(int token, bool value) const {
    return rows_ + (kHeadsPerBlock + 2 * token + value) * kPitch;
  }

  const Attention& a_;
  std::byte* rows_;
  int* slots_;
  int slot_ = -1;  // lane i has that of token i
};

}  // namespace fused_norm::cuda
