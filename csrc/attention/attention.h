// Attention of a few new tokens over a KV cache, as its kernel sees it.
#pragma once

#include <algorithm>

#include "gemm/plan/decode_plan.h"

namespace fused_norm {

inline constexpr int kChunkKeys = 16;     // which a warp takes at a time
inline constexpr int kHeadsPerBlock = 8;  // of one group
inline constexpr int kMaxHeadSize = 256;
inline constexpr int kMaxNewTokens = 16;

// Bytes between rows in shared memory. An odd count of vectors spreads eight rows over all banks.
FN_HOST_DEVICE constexpr int pitch_of(int elements) {
  return (2 * elements / kVectorBytes | 1) * kVectorBytes;
}

// The head size that a kernel is compiled for. A lane takes a 32nd of it, in one aligned access.
FN_HOST_DEVICE constexpr int head_width(int64_t size) {
  return size <= 64 ? 64 : (size <= 128 ? 128 : kMaxHeadSize);
}

// [batch, heads, tokens, columns], whose columns are adjacent. Steps are in bytes.
struct HeadArray {
  std::byte* data = nullptr;
  int64_t steps[3] = {};

  FN_HOST_DEVICE std::byte* at(int batch, int head, int token) const {
    return data + (batch * steps[0]) + (head * steps[1]) + (token * steps[2]);
  }
};

struct Attention {
  DType dtype{};
  int batch = 0;
  int groups = 0;  // heads of the cache
  int group_size = 0;
  int tokens = 0;
  int length = 0;  // of the cache
  int head_size = 0;
  float inverse_head_size = 0;
  float scale = 1;

  HeadArray keys;
  HeadArray values;
  HeadArray query;
  HeadArray key;
  HeadArray value;
  HeadArray result;
  const int64_t* positions = nullptr;
  HeadArray mask;  // a byte for each key, or null

  // QK-norm, for which either weight may be null, and then RoPE of `pairs` pairs, by halves.
  const std::byte* query_weight = nullptr;
  const std::byte* key_weight = nullptr;
  float eps = 0;
  float weight_offset = 0;
  HeadArray cos;
  HeadArray sin;
  int pairs = 0;

  // A cluster takes one token of some heads of a group. The first `warps` of each of its blocks
  // take the cache's chunks in turn, and so divide it into `parts`.
  int parts = 0;
  int warps = 0;
  int cluster = 1;
  int hinted_chunks = 0;  // that such a warp asks of L2 while the kernel before still runs

  FN_HOST_DEVICE int width() const { return head_width(head_size); }
  // Shared memory has rows for the queries, the new keys and the new values; then a chunk of keys
  // and of values for each warp; and last what the block receives of all parts' results.
  FN_HOST_DEVICE int rows_before_chunks() const { return kHeadsPerBlock + (2 * tokens); }
  FN_HOST_DEVICE int parts_offset() const {
    return (rows_before_chunks() + (warps * 2 * kChunkKeys)) * pitch_of(width());
  }
  int shared_bytes() const {
    const int head_pairs = ceil_div(std::min(group_size, kHeadsPerBlock), 2);
    const int slices = ceil_div(width() / 16, cluster);
    return parts_offset() + (parts * head_pairs * (1 + 8 * slices) * kVectorBytes);
  }
};

}  // namespace fused_norm
