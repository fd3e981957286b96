// What a head's epilogues and its merges both read of a token.
#pragma once

#include "cuda/tile.cuh"
#include "gemm/head.h"

namespace fused_norm::cuda {

struct Temperature {
  FN_KERNEL Temperature(const Head& head, int token) {
    float value = head.temperature;
    if (head.temperatures != nullptr) {
      visit_narrow(head.temperature_dtype, [&]<class T>(T) {
        value = *reinterpret_cast<const T*>(head.temperatures + token * head.temperature_step);
      });
    }
    greedy = value <= Head::kLeastTemperature;
    const bool valid =
        value >= (head.may_be_greedy ? 0 : Head::kLeastTemperature) && value <= FLT_MAX;
    // A unit of 0 would make NaN of -inf.
    unit =
        valid ? fmaxf(head.unit * reciprocal(fmaxf(value, Head::kLeastTemperature)), FLT_MIN) : NAN;
  }

  float unit;  // from what the epilogues hold to logits
  bool greedy;
};

}  // namespace fused_norm::cuda
