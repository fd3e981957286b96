// GemmKind::kOnce. A row's logits stay in the registers of one block, or of a cluster that divides
// its columns. Blocks stay and take one set of rows after another, so the next set's operands
// arrive while the last one is normalised.
#pragma once

#include "cuda/gemm/fragment.cuh"
#include "cuda/gemm/pipeline.cuh"

namespace fused_norm::cuda {

// Merges a warp's totals with those of the same warp in the cluster's other blocks. Like Team, it
// alternates between two sets of slots.
class TotalsExchange {
 public:
  FN_KERNEL TotalsExchange(const GemmArguments& arguments, std::byte* shared, int warp)
      : blocks_(arguments.plan.n_blocks),
        mine_(shared + arguments.plan.exchange_offset(arguments.gemm.k) +
              warp * arguments.plan.exchange_bytes()) {}

  FN_KERNEL Arrivals& arrivals() const { return *reinterpret_cast<Arrivals*>(mine_); }

  template <class Fragment>
  FN_KERNEL void merge(const Fragment& fragment, Totals (&rows)[2]) {
    const int set = exchanges_ % 2;
    const int lane = fragment.lane();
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
    for (int h = 0; h < 2; ++h) {
      const auto& [a, b] = theirs[h];
      const float maximum = Fragment::template across_lanes<Max>(fmaxf(a.maximum, b.maximum));
      rows[h] = fragment.merge_lanes(
          {maximum, a.sum * fragment.factor(a, maximum) + b.sum * fragment.factor(b, maximum)});
    }
  }

 private:
  static constexpr int kPerLane = kMaxGemmCluster / 4;

  int blocks_;
  std::byte* mine_;
  uint32_t exchanges_ = 0;
};

template <int kTile, bool kOperands>
class Once {
  using Part = Fragment<kTile, kOperands>;

 public:
  static FN_KERNEL void run(const GemmArguments& arguments, std::byte* shared) {
    const Gemm& gemm = arguments.gemm;
    const GemmPlan& plan = arguments.plan;
    const int warp = warp_index();
    TotalsExchange exchange(arguments, shared, warp);
    if (plan.n_blocks > 1 && warp < plan.warps() && Part::lane() == 0)
      exchange.arrivals().initialize();
    Pipeline<kTile, false> pipeline(arguments, shared);

    const int first_column = blockIdx.x % plan.n_blocks * kTile;
    const int k_boxes = ceil_div(gemm.k, kBox);
    const uint32_t row_blocks = plan.row_blocks(gemm.m);
    const uint32_t tasks = gemm.batch.count * row_blocks;
    const uint32_t step = gridDim.x / plan.n_blocks;
    const auto block_of = [&](uint32_t task) {
      return RowBlock{gemm.batch.locate(task / row_blocks),
                      static_cast<int>(task % row_blocks) * plan.rows()};
    };
    if (pipeline.multiplies()) {
      Outlet outlet(arguments, shared, warp);
      Part fragment(gemm);
#pragma unroll 1
      for (uint32_t task = blockIdx.x / plan.n_blocks; task < tasks; task += step) {
        pipeline.multiply(fragment.values, k_boxes);
        if (task + step >= tasks) ptx::let_next_kernel_start();
        fragment.place(block_of(task), warp);
        if (!fragment.exists()) continue;
        fragment.make_logits(first_column);
        normalize(fragment, arguments, exchange, first_column == 0);
        fragment.store(first_column, outlet);
      }
      outlet.close();
    } else if (pipeline.copies()) {
      for (uint32_t task = blockIdx.x / plan.n_blocks; task < tasks; task += step) {
        pipeline.copy_tile(block_of(task), first_column, k_boxes);
      }
    }
    pipeline.settle();
  }

 private:
  static FN_KERNEL void normalize(Part& fragment, const GemmArguments& arguments,
                                  TotalsExchange& exchange, bool first_block) {
    Totals mine[2] = {Totals::none(), Totals::none()};
    const bool log = arguments.gemm.log;
    if (log) {
      fragment.template absorb<false>(mine);
    } else {
      fragment.absorb(mine);
    }
    Totals whole[2] = {fragment.merge_lanes(mine[0]), fragment.merge_lanes(mine[1])};
    if (arguments.plan.n_blocks > 1) exchange.merge(fragment, whole);
    if (first_block) fragment.put_statistics(whole);
    if (log) return fragment.take_logarithms(whole);

    // The fragment holds weights relative to `mine`.
    float factors[2];
#pragma unroll
    for (int h = 0; h < 2; ++h)
      factors[h] =
          fragment.factor(mine[h], whole[h].maximum) * reciprocal(fragment.divisor(whole[h]));
    fragment.each([&](float& x, int e) { x *= factors[fragment.half(e)]; });
  }
};

}  // namespace fused_norm::cuda
