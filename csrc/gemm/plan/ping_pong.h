// Plans in which a block's two warpgroups take turns, so that one's epilogue runs under the other's
// WGMMAs. Alone, a warpgroup needs a tile of 3 x 2 boxes to keep up with its operands' traffic.
#pragma once

#include "gemm/plan/gemm_plan.h"

namespace fused_norm {

inline constexpr int kLongSide = 3 * kBox;
inline constexpr int kShortSide = 2 * kBox;
inline constexpr int kPingPongStages = 5;  // all that fit

inline bool is_ping_pong(const GemmPlan& plan) {
  return plan.kind == GemmKind::kLinear ? plan.rows() == kLongSide : plan.tile == kLongSide;
}

// Of a head's plan. In shorter slices, the longer last epilogue and the doubled merge undo the
// gain.
inline bool gains_by_ping_pong(const GemmPlan& plan, const GemmProblem& problem) {
  constexpr int kLeastTiles = 24;
  return plan.rows() == kShortSide && plan.tiles_per_slice >= kLeastTiles &&
         2 * plan.slices <= problem.max_slices;
}

// A head's plan, with each slice of its `n` columns divided between the warpgroups.
inline GemmPlan as_ping_pong(GemmPlan plan, int n) {
  const int tiles = ceil_div(n, kLongSide);
  plan.tile = kLongSide;
  plan.stages = kPingPongStages;
  plan.buffers = 0;
  plan.tiles_per_slice = ceil_div(tiles, 2 * plan.slices);
  plan.slices = ceil_div(tiles, plan.tiles_per_slice);
  return plan;
}

}  // namespace fused_norm
