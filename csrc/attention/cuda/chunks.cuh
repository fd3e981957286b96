// A warp's share of the cache: the chunks of keys that it takes, and its online softmax over them.
#pragma once

#include "attention/cuda/new_tokens.cuh"
#include "attention/cuda/parts.cuh"

namespace fused_norm::cuda {

// The warp's chunks that keep any key. It reads the mask for four of them at a time, a key a lane.
class KeptChunks {
 public:
  FN_KERNEL KeptChunks(const Attention& a, const AttentionTask& task)
      : a_(a), mask_(a.mask.at(task.batch, 0, task.token)), four_(task.part * kChunkKeys) {}

  // It passes L1 by, which could keep what was read before the mask was written.
  FN_KERNEL uint2 request_mask() const {
    const auto request = [&](int chunk) {
      const int key =
          four_ + (chunk + lane_index() / kChunkKeys) * stride() + lane_index() % kChunkKeys;
      return ptx::load_byte_from_l2(mask_ + key, key < a_.length && a_.mask.data != nullptr,
                                    key < a_.length);
    };
    return {request(0), request(2)};
  }

  // Goes back to the first of the four chunks.
  FN_KERNEL void take_mask(uint2 bytes) {
    kept_ = __ballot_sync(kAllLanes, bytes.x != 0) |
            uint64_t{__ballot_sync(kAllLanes, bytes.y != 0)} << kWarpSize;
    first_ = four_;
  }

  // Among the four.
  FN_KERNEL Chunk next_near() {
    Chunk chunk{0, 0};
#pragma unroll 1
    for (; chunk.kept == 0 && kept_ != 0; kept_ >>= kChunkKeys, first_ += stride())
      chunk = {first_, static_cast<uint16_t>(kept_)};
    return chunk;
  }

  FN_KERNEL Chunk next() {
#pragma unroll 1
    while (kept_ == 0 && a_.length - four_ > 4 * stride()) {
      four_ += 4 * stride();
      take_mask(request_mask());
    }
    return next_near();
  }

 private:
  FN_KERNEL int stride() const { return a_.parts * kChunkKeys; }

  const Attention& a_;
  const std::byte* mask_;
  int four_;  // the first key of the four chunks
  int first_ = 0;
  uint64_t kept_ = 0;  // from `first_` on
};

// The keys are the 16 rows of each matrix instruction, and the block's queries its 8 columns. A
// lane so has two queries, and an eighth of their keys or of their results' columns.
template <class T, int kWidth>
class WarpAttention {
 public:
  static constexpr int kPitch = pitch_of(kWidth);

  // `shared` begins with the queries.
  FN_KERNEL WarpAttention(const Attention& a, const AttentionTask& task, std::byte* shared)
      : a_(a), rows_(shared + (a.rows_before_chunks() + task.warp * 2 * kChunkKeys) * kPitch) {
    const int lane = lane_index();
    const int offset = lane % kVectors * kVectorBytes;
    keys_ = a.keys.at(task.batch, task.group, lane / kVectors) + offset;
    values_ = a.values.at(task.batch, task.group, lane / kVectors) + offset;
    target_ = ptx::shared_address(rows_) + lane / kVectors * kPitch + offset;
    shift_ = offset < 2 * a.head_size ? lane / kVectors : kChunkKeys;
    matrices_ = ptx::shared_address(rows_) + lane % 16 * kPitch + lane / 16 * kVectorBytes;
    queries_ = ptx::shared_address(shared) + min(lane % 8, task.heads - 1) * kPitch +
               lane / 8 * kVectorBytes;
    ptx::compute_now(keys_, values_, target_, shift_, matrices_, queries_);
  }

  // The first chunk is requested together with the mask, on the word of one that was read earlier.
  FN_KERNEL Chunk start(KeptChunks& chunks, Chunk expected) {
    const uint2 mask = chunks.request_mask();
    load(expected);
    chunks.take_mask(mask);
    const Chunk chunk = chunks.next();
    if (chunk.first != expected.first || chunk.kept != expected.kept) {
      ptx::wait_for_copies<0>();
      load(chunk);
    }
    return chunk;
  }

  // The next chunk's keys arrive while this one's values are used, and likewise its values.
  FN_KERNEL void run(KeptChunks& chunks, Chunk chunk, const NewTokens<T, kWidth>& new_tokens) {
#pragma unroll 1
    while (chunk.kept != 0) {
      const uint32_t fresh = new_tokens.among(chunk);
      float scores[4] = {};
      arrive();
      new_tokens.insert(fresh, rows_, false);
      multiply_keys(scores);
      const Chunk next = chunks.next();
      load_keys(next);
      const uint2 weights = weigh(scores, chunk.kept);
      arrive();
      new_tokens.insert(fresh, rows_ + kChunkBytes, true);
      multiply_values(weights);
      load_values(chunk = next);
    }
  }

  FN_KERNEL void hand_over(const Parts<T, kWidth>& parts) {
#pragma unroll
    for (Totals& totals : totals_) totals.sum = merge_lanes<Sum>(totals.sum, 4, kWarpSize);
    parts.send(totals_, results_);
  }

 private:
  static constexpr int kChunkBytes = kChunkKeys * kPitch;
  static constexpr int kVectors = 2 * kWidth / kVectorBytes;  // of a key

  FN_KERNEL void load(const Chunk& chunk) const {
    load_keys(chunk);
    load_values(chunk);
  }
  FN_KERNEL void load_keys(const Chunk& chunk) const {
    load(keys_, a_.keys.steps[2], target_, chunk);
  }
  FN_KERNEL void load_values(const Chunk& chunk) const {
    load(values_, a_.values.steps[2], target_ + kChunkBytes, chunk);
  }

  // What is masked is not read, and arrives as zeros.
  FN_KERNEL void load(const std::byte* source, int64_t step, uint32_t target,
                      const Chunk& chunk) const {
    constexpr int kKeys = kWarpSize / kVectors;
    __syncwarp();
    if (chunk.kept != 0) {
      const uint32_t kept = chunk.kept >> shift_;
      source += static_cast<uint32_t>(chunk.first) * step;
#pragma unroll
      for (int key = 0; key < kChunkKeys; key += kKeys, source += kKeys * step)
        ptx::copy_vector(target + key * kPitch, source, kept & 1 << key);
    }
    ptx::commit_copies();
  }

  // Of all but the last load.
  static FN_KERNEL void arrive() {
    ptx::wait_for_copies<1>();
    __syncwarp();
  }

  FN_KERNEL void multiply_keys(float (&scores)[4]) const {
    float odd[4] = {};
#pragma unroll
    for (int offset = 0; offset < 2 * kWidth; offset += 64) {
      const uint4 q = ptx::load_matrices(queries_ + offset);
      ptx::mma<T>(scores, ptx::load_matrices(matrices_ + offset), q.x, q.y);
      ptx::mma<T>(odd, ptx::load_matrices(matrices_ + offset + 32), q.z, q.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] += odd[i];
  }

  // A step of the online softmax. Returns the weights as the next instruction takes them.
  FN_KERNEL uint2 weigh(float (&scores)[4], uint32_t kept) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[i] =
          (kept >> (lane_index() / 4 + i / 2 * 8) & 1) != 0 ? scores[i] * a_.scale : kMinusInfinity;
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
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i) {
      const uint4 v = ptx::load_matrices<true>(matrices_ + kChunkBytes + 32 * i);
      ptx::mma<T>(results_[i], {v.x, v.z, v.y, v.w}, weights.x, weights.y);
    }
  }

  const Attention& a_;
  std::byte* rows_;  // a chunk of keys, and one of values
  // The lane's first vector of the cache, and of a chunk. A lane beyond the head keeps no key.
  const std::byte* keys_;
  const std::byte* values_;
  uint32_t target_;
  int shift_;
  // The lane's rows for load_matrices.
  uint32_t matrices_;
  uint32_t queries_;
  Totals totals_[2] = {Totals::none(), Totals::none()};  // each sum is the lane's own
  float results_[kWidth / 16][4] = {};
};

}  // namespace fused_norm::cuda
