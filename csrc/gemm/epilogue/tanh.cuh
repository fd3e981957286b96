// The soft cap's tanh.
#pragma once

#include "core/reductions.h"

namespace fused_norm::cuda {

// Within 5e-7 of the value at every magnitude: a minimax rational function on [-8, 8]. Hardware's
// tanh has 11 bits, and the library's takes two of the special function unit's turns, which the
// exponentials beside it are short of.
FN_KERNEL float hyperbolic_tangent(float x) {
  asm("min.NaN.xorsign.abs.f32 %0, %0, 0f41000000;" : "+f"(x));
  const float s = x * x;
  const float p = fmaf(fmaf(fmaf(1.14751474e-05F, s, 0.00295581087F), s, 0.129303575F), s, 1);
  const float q =
      fmaf(fmaf(fmaf(fmaf(2.47324351e-07F, s, 0.00023931537F), s, 0.0238357987F), s, 0.462636113F),
           s, 1);
  return x * p * reciprocal(q);
}

}  // namespace fused_norm::cuda
