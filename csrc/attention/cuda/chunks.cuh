// A warp's share of the cache: the chunks of keys that it takes, and its online softmax over them.
#pragma once

#include "attention/cuda/new_tokens.cuh"
#include "core/online_softmax.h"

namespace fused_norm::cuda {

struct Chunk {
  int first;      // key
  uint32_t kept;  // a bit for each key; 0 after the last chunk
};

// The warp's chunks that keep any key. It reads the mask for four of them at a time, a key a lane.
class KeptChunks {
 public:
  FN_KERNEL KeptChunks(const Attention& a, const AttentionTask& task)
      : a_(a),
        mask_(a.mask.at(task.batch, 0, task.token)),
        first_((threadIdx.x / kWarpSize * a.cluster + task.rank) * kChunkKeys) {}

  // Of the first four chunks. It passes L1 by, which could keep what was read before the mask was
  // written.
  FN_KERNEL void request_mask() {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int key = first_ + (2 * i + lane / kChunkKeys) * stride() + lane % kChunkKeys;
      bytes_[i] = ptx::load_byte_from_l2(mask_ + key, key < a_.length && a_.mask.data != nullptr,
                                         key < a_.length);
    }
  }

  FN_KERNEL void read_mask() {
    kept_ = __ballot_sync(kAllLanes, bytes_[0] != 0) |
            uint64_t{__ballot_sync(kAllLanes, bytes_[1] != 0)} << kWarpSize;
  }

  // With `near`, only among those whose mask has been read.
  FN_KERNEL Chunk next(bool near = false) {
#pragma unroll 1
    while (kept_ == 0) {
      if (near || a_.length - first_ <= 4 * stride()) return {};
      first_ += 4 * stride();
      request_mask();
      read_mask();
    }
    const int shift = (__ffsll(kept_) - 1) & -kChunkKeys;
    const uint32_t kept = kept_ >> shift & 0xffff;
    kept_ ^= uint64_t{kept} << shift;
    return {first_ + shift / kChunkKeys * stride(), kept};
  }

 private:
  FN_KERNEL int stride() const { return a_.warps * a_.cluster * kChunkKeys; }

  const Attention& a_;
  const std::byte* mask_;
  int first_;
  uint32_t bytes_[2];
  uint64_t kept_;
};

// The keys are the 16 rows of each matrix instruction, and the block's queries its 8 columns. A
// lane so has two queries, and an eighth of their keys or of their results' columns.
template <class T, int kWidth>
class WarpAttention {
 public:
  static constexpr int kPitch = pitch_of(kWidth);
  static constexpr int kBytes = 2 * kChunkKeys * kPitch;

  FN_KERNEL WarpAttention(const Attention& a, const AttentionTask& task, const std::byte* queries,
                          const std::byte* own)
      : a_(a),
        task_(task),
        queries_(ptx::shared_address(queries)),
        keys_(ptx::shared_address(own)) {}

  // The next chunk's keys arrive while this one's values are used, and likewise its values.
  FN_KERNEL void run(KeptChunks& chunks) {
    chunks.read_mask();
    Chunk chunk = chunks.next();
    load(a_.keys, keys_, chunk);
    load(a_.values, values(), chunk);
#pragma unroll 1
    while (chunk.kept != 0) {
      float scores[4] = {};
      arrive();
      multiply_keys(scores);
      const Chunk next = chunks.next();
      load(a_.keys, keys_, next);
      const uint2 weights = weigh(scores, chunk.kept);
      arrive();
      multiply_values(weights);
      load(a_.values, values(), chunk = next);
    }
  }

  // `results` is [heads, kWidth], and may be the warp's own memory.
  FN_KERNEL void hand_over(Totals* totals, float* results) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int head = lane() % 4 * 2 + h;
      const float sum = merge_lanes<Sum>(totals_[h].sum, 4, kWarpSize);
      if (head >= task_.heads) continue;
      if (lane() < 4) totals[head] = {totals_[h].maximum, sum};
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i)
        results[head * kWidth + 8 * i + lane() / 4] = results_[i / 2][i % 2 * 2 + h];
    }
  }

 private:
  static FN_KERNEL int lane() { return threadIdx.x % kWarpSize; }
  FN_KERNEL uint32_t values() const { return keys_ + kChunkKeys * kPitch; }

  // What is masked is not read, and arrives as zeros.
  FN_KERNEL void load(const HeadArray& cache, uint32_t target, const Chunk& chunk) const {
    constexpr int kVectors = 2 * kWidth / kVectorBytes;
    __syncwarp();
    if (chunk.kept != 0) {
      const int offset = lane() % kVectors * kVectorBytes;
      const int first = lane() / kVectors;
      const uint32_t kept = offset < 2 * a_.head_size ? chunk.kept >> first : 0;
      const std::byte* source = cache.at(task_.batch, task_.group, chunk.first + first) + offset;
#pragma unroll
      for (int key = 0; key < kChunkKeys; key += kWarpSize / kVectors) {
        ptx::copy_vector(target + (first + key) * kPitch + offset, source + key * cache.steps[2],
                         (kept >> key & 1) != 0);
      }
    }
    ptx::commit_copies();
  }

  // Of all but the last load.
  static FN_KERNEL void arrive() {
    ptx::wait_for_copies<1>();
    __syncwarp();
  }

  FN_KERNEL void multiply_keys(float (&scores)[4]) const {
    const uint32_t keys = keys_ + lane() % 16 * kPitch + lane() / 16 * kVectorBytes;
    const uint32_t queries =
        queries_ + min(lane() % 8, task_.heads - 1) * kPitch + lane() / 8 * kVectorBytes;
    float odd[4] = {};
#pragma unroll
    for (int offset = 0; offset < 2 * kWidth; offset += 64) {
      const uint4 q = ptx::load_matrices(queries + offset);
      ptx::mma<T>(scores, ptx::load_matrices(keys + offset), q.x, q.y);
      ptx::mma<T>(odd, ptx::load_matrices(keys + offset + 32), q.z, q.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] += odd[i];
  }

  // A step of the online softmax. Returns the weights as the next instruction takes them.
  FN_KERNEL uint2 weigh(float (&scores)[4], uint32_t kept) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[i] =
          (kept >> (lane() / 4 + i / 2 * 8) & 1) != 0 ? scores[i] * a_.scale : kMinusInfinity;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float top = fmaxf(totals_[h].maximum,
                              merge_lanes<Max>(fmaxf(scores[h], scores[h + 2]), 4, kWarpSize));
      const float factor = totals_[h].step_to(top, kNaturalRate).factor;
      scores[h] = MaximumStep(scores[h], top, kNaturalRate).factor;
      scores[h + 2] = MaximumStep(scores[h + 2], top, kNaturalRate).factor;
      totals_[h] = {top, fmaf(totals_[h].sum, factor, scores[h] + scores[h + 2])};
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i) results_[i / 2][i % 2 * 2 + h] *= factor;
    }
    return {ptx::transposed(Packing<T>::pack(scores)),
            ptx::transposed(Packing<T>::pack(scores + 2))};
  }

  FN_KERNEL void multiply_values(uint2 weights) {
    const uint32_t rows =
        values() + (lane() % 8 + lane() / 16 * 8) * kPitch + lane() / 8 % 2 * kVectorBytes;
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i)
      ptx::mma<T>(results_[i], ptx::load_matrices<true>(rows + 32 * i), weights.x, weights.y);
  }

  const Attention& a_;
  const AttentionTask& task_;
  uint32_t queries_;
  uint32_t keys_;
  Totals totals_[2] = {Totals::none(), Totals::none()};  // each sum is the lane's own
  float results_[kWidth / 16][4] = {};
};

}  // namespace fused_norm::cuda
