// A stream, and how much of the card its kernels get.
#pragma once

#include "core/device.h"
#include "cuda/driver.h"

namespace fused_norm::cuda {

// Green contexts and MPS give a stream only some multiprocessors, which also bounds its clusters.
// So facts are kept for each context, not for each device.
class Stream {
 public:
  // `handle` belongs to the current device.
  explicit Stream(cudaStream_t handle);

  cudaStream_t handle() const { return handle_; }
  // No two contexts of a process ever have the same.
  unsigned long long context_id() const { return context_id_; }
  const DeviceFacts& facts() const { return facts_; }

  // Takes effect for the Streams that are made from now on in this one's context.
  void set_max_cluster(int blocks) const;

  // Like `check`, for a call about clusters of so many blocks. If their size was the error, it
  // rules that size out and throws ClusterRefused.
  void check_cluster(cudaError_t status, unsigned blocks) const;

  // The runtime's occupancy queries answer for the current context.
  class Current {
   public:
    explicit Current(const Stream& stream);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();
  };

 private:
  DeviceFacts query() const;

  cudaStream_t handle_;
  CUcontext context_ = nullptr;
  unsigned long long context_id_ = 0;
  DeviceFacts facts_;
};

}  // namespace fused_norm::cuda
