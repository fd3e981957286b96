// GemmKind::kSinglePass. A row's logits stay in the registers of one block, or of a cluster that
// divides its columns. Blocks stay and take one set of rows after another, so the next set's
// operands arrive while the last one is normalised.
#pragma once

#include "gemm/epilogue/merge_lanes.cuh"
#include "gemm/epilogue/softmax.cuh"

namespace fused_norm::cuda {

// Merges a warp's totals with those of the same warp in the cluster's other blocks. Like Team, it
// alternates between two sets of slots.
class TotalsExchange {
 public:
  FN_KERNEL TotalsExchange(const SoftmaxArguments& arguments, std::byte* shared, int warp)
      : blocks_(arguments.plan.n_blocks),
        mine_(shared + arguments.plan.exchange_offset(arguments.gemm.k) +
              warp * arguments.plan.exchange_bytes()) {}

  FN_KERNEL bool has_peers() const { return blocks_ > 1; }
  FN_KERNEL Arrivals& arrivals() const { return *reinterpret_cast<Arrivals*>(mine_); }

  FN_KERNEL void merge(Totals (&rows)[2], float rate) {
    const int set = exchanges_ % 2;
    const int lane = threadIdx.x % kWarpSize;
    // A slot holds both of a lane's rows. The four lanes that share them divide the blocks.
    float4* slots =
        reinterpret_cast<float4*>(&arrivals() + 1) + (set * kWarpRows / 2 + lane / 4) * blocks_;
    uint64_t* arrived = &arrivals().sets[set];
    if (lane == 0) ptx::mbarrier_expect(arrived, blocks_ * kWarpRows * sizeof(Totals));
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (lane % 4 + 4 * i >= blocks_) break;
      ptx::send(slots + __clusterRelativeBlockRank(),
                {rows[0].maximum, rows[0].sum, rows[1].maximum, rows[1].sum}, arrived,
                lane % 4 + 4 * i);
    }
    ptx::mbarrier_wait(arrived, exchanges_++ / 2 % 2);
    Totals theirs[2][kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int block = lane % 4 + 4 * i;
      const float4 slot =
          block < blocks_ ? slots[block] : float4{kMinusInfinity, 0, kMinusInfinity, 0};
      theirs[0][i] = {slot.x, slot.y};
      theirs[1][i] = {slot.z, slot.w};
    }
#pragma unroll
    for (int h = 0; h < 2; ++h)
      rows[h] = merge_totals<4>(theirs[h][0].merged(theirs[h][1], rate), rate);
  }

 private:
  static constexpr int kPerLane = kMaxGemmCluster / 4;

  int blocks_;
  std::byte* mine_;
  uint32_t exchanges_ = 0;
};

template <int kColumns, Extras kExtras>
class SinglePass : public SoftmaxEpilogue<kColumns, kExtras> {
  using Base = SoftmaxEpilogue<kColumns, kExtras>;
  using Base::gemm_;
  using Base::logits_;

 public:
  static constexpr bool kOneTile = true;

  static FN_KERNEL void initialize(const SoftmaxArguments& arguments, std::byte* shared) {
    const int warp = warp_index();
    if (arguments.plan.n_blocks > 1 && warp < arguments.plan.warps() &&
        threadIdx.x % kWarpSize == 0)
      TotalsExchange(arguments, shared, warp).arrivals().initialize();
  }

  FN_KERNEL SinglePass(const SoftmaxArguments& arguments, std::byte* shared, int warp)
      : Base(arguments, shared, warp), exchange_(arguments, shared, warp) {}

  template <class Ring>
  FN_KERNEL void take_tile(Ring&, int first, int) {
    if (!logits_.exists()) return;
    logits_.make(first);
    normalize(first == 0);
    logits_.write(first, this->store_);
  }

 private:
  FN_KERNEL void normalize(bool first_block) {
    Totals mine[2] = {Totals::none(), Totals::none()};
    if (gemm_.log) {
      logits_.template absorb<false>(mine);
    } else {
      logits_.absorb(mine);
    }
    Totals whole[2] = {logits_.of_four_lanes(mine[0]), logits_.of_four_lanes(mine[1])};
    if (exchange_.has_peers()) exchange_.merge(whole, logits_.rate());
    if (first_block) logits_.put_statistics(whole);
    if (gemm_.log) return logits_.take_logarithms(whole);

    // The tile holds weights relative to `mine`.
    float factors[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      factors[h] = mine[h].step_to(whole[h].maximum, logits_.rate()).factor *
                   reciprocal(logits_.divisor(whole[h]));
    }
    logits_.each([&](float& x, int e) { x *= factors[logits_.half(e)]; });
  }

  TotalsExchange exchange_;
};

}  // namespace fused_norm::cuda
