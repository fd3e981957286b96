// The mainloop of every GEMM kernel. A block's last warp, the producer, has TMA copy boxes into a
// ring of stages. Its first warps, the consumers, multiply them with WGMMA as they arrive.
#pragma once

#include "gemm/plan/ping_pong.h"
#include "gemm/sm90/ptx.cuh"

namespace fused_norm::cuda {

inline constexpr int kGroupWarps = kGroupThreads / kWarpSize;

// 64 x 64 elements of a matrix.
struct Box {
  const CUtensorMap* map;
  int at[5];
};

// In a box, rows are 128 bytes, and their 16-byte pieces are permuted to spread over the banks.
template <class Byte>
FN_KERNEL Byte* swizzled(Byte* box, uint32_t row, uint32_t piece) {
  return box + row * kBox * 2 + (piece ^ row % 8) * 16;
}

// A stage holds a tile's boxes of `b`, and then a box of `a` for each warpgroup. With kResident,
// all of `a` is copied once, for a block's only task, and the stages hold `b` alone.
//
// `Operands` says where boxes lie: a(row, k_box) and b(first_column, box, k_box) give a Box. Its
// prefetch(k_box) follows each stage's loads.
//
// With kPingPong, two warpgroups take turns, and each multiplies all of its stages alone.
template <int kTile, bool kResident, bool kPingPong = false>
class Mainloop {
 public:
  FN_KERNEL Mainloop(const GemmPlan& plan, const int& k, std::byte* shared)
      : plan_(plan),
        k_(k),
        warp_(warp_index()),
        resident_(shared),
        stages_(shared + plan.resident_bytes(k)),
        full_(reinterpret_cast<uint64_t*>(shared + plan.barriers_offset(k))) {
    if (is_producer()) {
      for (int stage = 0; stage < plan.stages; ++stage) {
        ptx::mbarrier_init(full_ + stage, 1);
        ptx::mbarrier_init(empty(stage), (kPingPong ? kGroupWarps : plan.warps()) * plan.m_blocks);
      }
      ptx::mbarrier_init(resident_full(), 1);
      ptx::publish_mbarriers();
    }
    __syncthreads();
    settle();
    ptx::wait_for_previous_kernel();
  }

  // A cluster's blocks write to each other's shared memory, so none may be missing.
  FN_KERNEL void settle() const {
    if (kResident || plan_.cluster() == 1) return;
    __syncwarp();
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }

  FN_KERNEL int warp() const { return warp_; }
  FN_KERNEL bool is_consumer() const {
    return warp_ < (kPingPong ? 2 * kGroupWarps : plan_.warps());
  }
  static FN_KERNEL bool is_producer() { return threadIdx.x == blockDim.x - kWarpSize; }

  template <class Operands>
  FN_KERNEL void load_resident(const Operands& operands, int first_row) const {
    ptx::mbarrier_expect(resident_full(), k_boxes() * a_bytes());
    for (int k_box = 0; k_box < k_boxes(); ++k_box)
      load_a(operands, first_row, k_box, resident_ + k_box * a_bytes(), resident_full());
  }
  FN_KERNEL void await_resident() const { ptx::mbarrier_wait(resident_full(), 0); }

  // What one multiplication will consume.
  template <class Operands>
  FN_KERNEL void load_tile(const Operands& operands, int first_row, int first_column) {
#pragma unroll 1
    for (int k_box = 0; k_box < k_boxes(); ++k_box) {
      produce(stage_bytes(), [&](std::byte* stage, uint64_t* barrier) {
        if constexpr (!kResident) load_a(operands, first_row, k_box, stage + kBBytes, barrier);
#pragma unroll
        for (int box = 0; box < kTile / kBox; ++box) {
          // Two blocks that share `b` each fetch half of it, and multicast that to both.
          if (shares_b() && box % 2 != blockIdx.x % 2) continue;
          load(operands.b(first_column, box, k_box), stage + box * kBoxBytes, barrier,
               shares_b() ? 2 : 1);
        }
        operands.prefetch(k_box);
      });
    }
  }

  // An epilogue's operands can take the ring too. fill(stage, barrier) copies `bytes` into the next
  // stage, and use(stage) reads them.
  template <class Fill>
  FN_KERNEL void produce(int bytes, Fill fill) {
    ptx::mbarrier_wait(empty(stage_), parity_ ^ 1);
    ptx::mbarrier_expect(full_ + stage_, bytes);
    fill(stage(), full_ + stage_);
    advance();
  }
  template <class Use>
  FN_KERNEL void consume(Use use) {
    await_stage();
    use(stage());
    __syncwarp();
    release(stage_);
    advance();
  }

  // What lies outside the matrix arrives as zeros.
  static FN_KERNEL void load(const Box& box, std::byte* target, uint64_t* barrier, int blocks = 1) {
    ptx::copy_box(target, *box.map, box.at, barrier, blocks);
  }

  // `facts` says whether the dtype is bfloat16, and whether `a` and `b` run along k. These are
  // immediates of the instruction. Branching on them here, one at a time, leaves the rest of a
  // kernel to be compiled once.
  template <bool... kKnown>
  FN_KERNEL void multiply(float (&accumulator)[kTile / 2], const bool (&facts)[3]) {
    if constexpr (sizeof...(kKnown) == 3) {
      multiply_as<kKnown...>(accumulator);
    } else if (facts[sizeof...(kKnown)]) {
      multiply<kKnown..., true>(accumulator, facts);
    } else {
      multiply<kKnown..., false>(accumulator, facts);
    }
  }

  template <bool kBFloat16, bool kAKMajor, bool kBKMajor>
  FN_KERNEL void multiply_as(float (&accumulator)[kTile / 2]) {
    multiply_as<kBFloat16, kAKMajor, kBKMajor>(accumulator, [](int) {});
  }

  // meanwhile(k_box) runs under each stage's WGMMAs. If `flips_b`, `b` runs the other way.
  template <bool kBFloat16, bool kAKMajor, bool kBKMajor, class Meanwhile>
  FN_KERNEL void multiply_as(float (&accumulator)[kTile / 2], Meanwhile meanwhile,
                             bool flips_b = false) {
    ptx::pin_accumulator(accumulator);
    const auto issue = [&](int k_box) {
      const std::byte* a_boxes = kResident ? resident_ + k_box * a_bytes() : stage() + kBBytes;
      const uint64_t a = ptx::matrix_descriptor(a_boxes + warp_ / 4 * kBoxBytes);
      const uint64_t b = ptx::matrix_descriptor(stage());
      await_stage();
      const auto take = [&](auto steps, auto b_k_major) {
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < steps; ++i) {
          ptx::wgmma<kBFloat16, kAKMajor, b_k_major()>(accumulator, a + i * step(kAKMajor),
                                                       b + i * step(b_k_major), k_box > 0 || i > 0);
        }
        ptx::wgmma_commit();
      };
      constexpr std::integral_constant<int, kBox / 16> kWholeBox;
      if (flips_b) {
        take(kWholeBox, std::bool_constant<!kBKMajor>{});
      } else if (k_ - k_box * kBox > kBox / 2) {
        take(kWholeBox, std::bool_constant<kBKMajor>{});
      } else {
        take(std::integral_constant<int, kBox / 32>{}, std::bool_constant<kBKMajor>{});
      }
    };
    const int last = take_stages(issue, meanwhile);
    ptx::wgmma_wait<0, kBFloat16 * 4 + kAKMajor * 2 + kBKMajor>();
    ptx::pin_accumulator(accumulator);
    release(last);
  }

  // For kPingPong. Each accumulator takes one box of the tile's short side, times all of its long
  // one; if `b` is the short side, they are transposed. `a` runs along k. issued() runs under the
  // last WGMMAs.
  template <bool kBFloat16, class Issued>
  FN_KERNEL void multiply_alone(float (&first)[kLongSide / 2], float (&second)[kLongSide / 2],
                                bool b_k_major, Issued issued) {
    const auto issue = [&](int k_box) {
      const uint64_t a = ptx::matrix_descriptor(stage() + kBBytes);
      const uint64_t b = ptx::matrix_descriptor(stage());
      await_stage();
      const auto take = [&](auto k_major) {
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBox / 8; ++i) {
          auto& accumulator = i % 2 == 0 ? first : second;
          const int box = i % 2 * kBoxBytes / 16;
          const uint64_t from_a = a + i / 2 * step(true);
          const uint64_t from_b = b + i / 2 * step(k_major);
          const bool adds = k_box > 0 || i >= 2;
          if constexpr (kTile == kShortSide) {
            ptx::wgmma<kBFloat16, k_major(), true>(accumulator, from_b + box, from_a, adds);
          } else {
            ptx::wgmma<kBFloat16, true, k_major()>(accumulator, from_a + box, from_b, adds);
          }
        }
        ptx::wgmma_commit();
      };
      b_k_major ? take(std::true_type{}) : take(std::false_type{});
    };
    ptx::pin_accumulator(first);
    ptx::pin_accumulator(second);
    const int last = take_stages(issue, [](int) {});
    issued();
    ptx::wgmma_wait<0, kBFloat16>();
    ptx::pin_accumulator(first);
    ptx::pin_accumulator(second);
    release(last);
  }

  // Passes over the stages of the other warpgroup's tile.
  FN_KERNEL void skip_tile() {
    const int ahead = stage_ + k_boxes();
    stage_ = ahead % plan_.stages;
    parity_ ^= ahead / plan_.stages % 2;
  }

 private:
  static constexpr int kBBytes = kTile / kBox * kBoxBytes;

  // Sixteen of k are 32 bytes along a row, or 16 rows; a descriptor counts in 16 bytes.
  static FN_KERNEL constexpr int step(bool k_major) { return k_major ? 2 : 128; }

  // issue(k_box) starts a stage's WGMMAs. Returns the last stage, whose WGMMAs still run.
  template <class Issue, class Meanwhile>
  FN_KERNEL int take_stages(Issue issue, Meanwhile meanwhile) {
    int previous = 0;
    int k_box = 0;
#pragma unroll 1
    do {
      issue(k_box);
      // The stage before is free once only this one's WGMMAs are left.
      ptx::wgmma_wait<1>();
      if (k_box > 0) release(previous);
      previous = stage_;
      advance();
      meanwhile(k_box);
    } while (++k_box < k_boxes());
    return previous;
  }

  FN_KERNEL void await_stage() const { ptx::mbarrier_wait(full_ + stage_, parity_); }

  FN_KERNEL void release(int stage) const {
    const int lane = threadIdx.x % kWarpSize;
    if (!shares_b()) {
      if (lane == 0) ptx::mbarrier_arrive(empty(stage));
    } else if (lane < 2) {
      ptx::mbarrier_arrive(empty(stage), lane);
    }
  }

  template <class Operands>
  FN_KERNEL void load_a(const Operands& operands, int first_row, int k_box, std::byte* target,
                        uint64_t* barrier) const {
#pragma unroll 1
    for (int group = 0; group < plan_.groups; ++group)
      load(operands.a(first_row + group * kBox, k_box), target + group * kBoxBytes, barrier);
  }

  FN_KERNEL int k_boxes() const { return ceil_div(static_cast<uint32_t>(k_), kBox); }
  FN_KERNEL bool shares_b() const { return !kResident && plan_.m_blocks == 2; }
  FN_KERNEL int a_bytes() const { return plan_.groups * kBoxBytes; }
  FN_KERNEL int stage_bytes() const { return kBBytes + (kResident ? 0 : a_bytes()); }
  FN_KERNEL std::byte* stage() const { return stages_ + stage_ * stage_bytes(); }
  FN_KERNEL uint64_t* empty(int stage) const { return full_ + kMaxStages + stage; }
  FN_KERNEL uint64_t* resident_full() const { return full_ + 2 * kMaxStages; }

  FN_KERNEL void advance() {
    if (++stage_ < plan_.stages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  const GemmPlan& plan_;
  const int& k_;
  int warp_;
  std::byte* resident_;
  std::byte* stages_;
  uint64_t* full_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace fused_norm::cuda
