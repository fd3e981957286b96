// A language model's head, as GemmKind::kReduce sees it. Its GEMM leaves a summary of each token's
// logits in each slice of the vocabulary, and a small kernel merges those.
#pragma once

#include <cfloat>
#include <climits>

#include "gemm/gemm.h"
#include "gemm/scheduler.h"

namespace fused_norm {

// The tokens that are not ignored. Only the device knows them in a CUDA graph.
struct LiveTokens {
  TileScheduler scheduler;
  int slices = 0;
  int count = 0;
};

// Packs the rows of the live tokens, and picks the schedule that was planned for so many.
struct TokenGather {
  static constexpr int kStep = 256;  // tokens from one schedule to the next
  static constexpr int kMaxTokens = 32 * kStep;
  static constexpr int kTokensPerBlock = 32;

  const int64_t* targets;
  int64_t ignore_index;
  int tokens;
  int row_bytes;  // these two are multiples of 16
  int64_t row_step;
  const std::byte* rows;
  std::byte* packed;  // it and `order` are left as they are if no token is ignored
  int* order;         // each packed row's token
  LiveTokens* live;
  LiveTokens schedules[kMaxTokens / kStep + 1];
};

struct alignas(8) Candidate {
  float logit;
  int column;
};

// What stands for a Partial where tokens are chosen.
struct alignas(16) Shortlist {
  Totals totals;
  int length;        // kSelect: of the slice's list
  int first_column;  // kDraw: of the box that was drawn
};

struct Head {
  enum class Goal : uint8_t {
    kScore,   // the targets' log-probabilities
    kDraw,    // a token from the whole softmax
    kSelect,  // the k best tokens or, with `randomness`, one of them
  };

  static constexpr int kMaxSlices = 5 * kWarpSize;
  static constexpr int kMaxK = 64;
  // Room for a whole tile beside k: before its first one, a slice may know no bound.
  static constexpr int kListLength = kSliceTile + kMaxK;
  static constexpr int kMaxMergeThreads = 512;
  // A lower temperature counts as 0, which is greedy. Logits times its inverse stay finite.
  static constexpr float kLeastTemperature = 0x1p-60F;
  // A token's random numbers, and their bits.
  enum Draw : int { kAmongBest, kAmongSlices, kAmongBoxes, kWithinBox, kDraws };
  static constexpr int kRandomBits = 53;

  Goal goal = Goal::kScore;
  int tokens = 0;
  int slices = 0;

  // The epilogues hold x = multiplier * (accumulator + bias), or its tanh if `caps`. A logit is
  // x * unit / temperature, of which the exponential's own factor takes care.
  bool rounds = false;  // accumulator + bias, to the operands' dtype
  bool caps = false;
  float multiplier = 1;
  float unit = 1;
  const std::byte* temperatures = nullptr;  // without them, every token has `temperature`
  int64_t temperature_step = 0;
  DType temperature_dtype{};
  float temperature = 1;

  // kScore
  bool entropy = false;
  const int64_t* targets = nullptr;
  Partial* partials = nullptr;       // [slices, tokens]
  const LiveTokens* live = nullptr;  // these three are a TokenGather's, or null
  const int* order = nullptr;
  std::byte* packed = nullptr;

  // kDraw and kSelect
  int k = 0;
  const int64_t* randomness = nullptr;  // [tokens, kDraws]
  bool may_be_greedy = false;
  Shortlist* shortlists = nullptr;  // [tokens, slices]
  float* boxes = nullptr;           // kDraw: [tokens, slices, kBox] of x
  Candidate* lists = nullptr;       // kSelect: [tokens, slices, kListLength]
  int* bounds = nullptr;            // kSelect: [tokens, kMaxK]; see Bounds
  float* scores = nullptr;          // log-probabilities, or logits if there are `log_sums`
  int64_t* indices = nullptr;
  float* log_sums = nullptr;
};

}  // namespace fused_norm
