// Hands partial results from the warps of a cluster to the blocks that add them up.
#pragma once

#include "cuda/sm80.cuh"

namespace fused_norm::cuda {

// Values are pushed, and counted on the receiver's mbarrier. Pulling them would take two cluster
// barriers with memory fences. Every thread of the cluster makes an Inbox, and calls `close` once
// it has sent its values.
class Inbox {
 public:
  // The block will receive so many `bytes`.
  FN_KERNEL Inbox(int blocks, int bytes) : alone_(!ptx::kHopper || blocks == 1) {
    if (alone_) return;
    if (threadIdx.x == 0) {
      ptx::mbarrier_init(barrier(), 1);
      ptx::publish_mbarriers();
    }
    __syncwarp();
    ptx::cluster_arrive();
    ptx::cluster_wait();
    if (threadIdx.x == 0) ptx::mbarrier_expect(barrier(), bytes);
  }

  // Calls use(send), where send(rank, slot, value) writes the shared memory of the block `rank`.
  template <class Use>
  FN_KERNEL void post(Use use) const {
    if (alone_) return use([](int, float4* slot, float4 value) { *slot = value; });
    use([](int rank, float4* slot, float4 value) { ptx::send(slot, value, barrier(), rank); });
  }

  FN_KERNEL void close() const {
    if (alone_) __syncthreads();
  }

  // Until all has arrived. A block that receives anything must not end before.
  FN_KERNEL void wait() const {
    if (!alone_) ptx::mbarrier_wait(barrier(), 0);
  }

 private:
  static FN_KERNEL uint64_t* barrier() {
    __shared__ uint64_t arrivals;
    return &arrivals;
  }

  bool alone_;
};

}  // namespace fused_norm::cuda
