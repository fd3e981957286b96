// Rotary position embedding (RoPE) at the ATen level.
#pragma once

#include "torch/checks.h"

namespace fused_norm {

struct Rotary {
  at::Tensor cos;  // [..., turned / 2], or undefined for no rotation
  at::Tensor sin;
  bool interleaved = false;

  // That the tables fit heads of `width` columns, in an array of the shape `rows`.
  void check(const Checks& checks, c10::SymIntArrayRef rows, const c10::SymInt& width) const;

  // Turns the last dimension of `heads` in place.
  void turn(const at::Tensor& heads) const;
};

}  // namespace fused_norm
