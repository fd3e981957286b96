// The compiled kernels of a language model's head, as host code sees them.
#pragma once

#include <array>

#include "gemm/head.h"
#include "gemm/sm90/kernels.h"

namespace fused_norm::cuda {

struct HeadArguments : SoftmaxArguments {
  CUtensorMap packed;  // takes the place of `a` once tokens are ignored
  Head head;
};

struct PartialsMerge {
  LogProbMerge merge;
  const LiveTokens* live;  // may be null
};

// All but merge_partials need sm_90a.
struct HeadKernels {
  std::array<const void*, 3> gemms;  // by goal; they take HeadArguments
  const void* score_ping_pong;       // and so does this
  const void* gather_tokens;         // takes a TokenGather, and a warp for each token
  const void* clear_bounds;          // takes a Head, and a thread for each bound
  const void* merge_partials;        // takes a PartialsMerge, and a warp for each token
  const void* merge_boxes;           // takes a Head, and a warp for each token
  const void* merge_lists;           // takes a Head, and a block for each token
};

HeadKernels head_kernels();

}  // namespace fused_norm::cuda
