// What the planners know about the part of a card that a launch will run on.
#pragma once

#include <exception>

namespace fused_norm {

struct DeviceFacts {
  int multiprocessors = 0;
  bool hopper = false;            // the code that runs on it was compiled for sm_90 or later
  int max_cluster = 1;            // blocks
  bool wgmma = false;             // and for sm_90a, which the fused GEMM kernels need
  double bytes_per_clock = 12.8;  // of memory bandwidth, for each multiprocessor; an H100's
  bool bfloat16_gemm = false;
};

// The driver would not launch a cluster that `max_cluster` allowed. That has been lowered since.
struct ClusterRefused : std::exception {};

// Repeats `plan_and_launch` until its clusters are small enough; at worst it uses none.
template <class Function>
void with_fitting_clusters(Function plan_and_launch) {
  while (true) {
    try {
      return plan_and_launch();
    } catch (const ClusterRefused&) {
      continue;
    }
  }
}

}  // namespace fused_norm
