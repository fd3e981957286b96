// The decode kernel: linear layers that read 1 to 64 rows, at the speed of reading their weights.
#include "gemm/decode/epilogue.cuh"
#include "gemm/decode/launch.h"
#include "gemm/decode/prologue.cuh"

namespace fused_norm::cuda {
namespace {

// Multiplies each step as it arrives, and gives its stage to a later one.
template <bool kTransposed, bool kNormalizes, class Accumulator, class Load>
FN_KERNEL void mainloop(const Decode& decode, Accumulator& accumulator, Load load) {
  const DecodePlan& plan = decode.plan;
  const bool shares_input = !kNormalizes && plan.splits < plan.warps;
  const auto sync = [&] { shares_input ? __syncthreads() : __syncwarp(); };
  const auto multiply = [&](int step, int stage) {
    accumulator.template multiply<kTransposed>(
        stage, kNormalizes ? step * 2 * plan.rows * plan.step_depth : stage);
  };
  if (Accumulator::kIsShort && plan.stages == plan.steps) {
    ptx::wait_for_copies<0>();
    sync();
#pragma unroll(Accumulator::kUnroll)
    for (int step = 0; step < plan.steps; ++step) multiply(step, step * plan.stage_bytes);
    return;
  }
  int stage = 0;
#pragma unroll 1
  for (int step = 0; step < plan.steps; ++step) {
    ptx::wait_for_copies(plan.stages - 1);
    sync();
    multiply(step, stage);
    if (step + plan.stages < plan.steps) {
      sync();
      load(stage);
      if (step == plan.trigger_step) ptx::let_next_kernel_start();
    }
    ptx::commit_copies();
    stage += plan.stage_bytes;
    if (stage == plan.stages * plan.stage_bytes) stage = 0;
  }
}

// Several blocks share a multiprocessor, and the next kernel's take their places as they end. So
// its weights are on their way while this kernel's last results are. With kVectors, which is then
// the prologue's, the kernel has a norm.
template <class T, int kRows, int kGroups, int kVectors = 0>
__global__ void __maxnreg__(kRows* kGroups <= 32 ? 80 : 128)
    decode_kernel(const __grid_constant__ Decode decode) {
  constexpr bool kNormalizes = kVectors > 0;
  extern __shared__ __align__(128) std::byte shared[];
  const DecodePlan& plan = decode.plan;
  const uint32_t ring = ptx::shared_address(shared);
  const auto for_each_stage = [&](auto visit) {
#pragma unroll 1
    for (int stage = 0; stage < plan.stages * plan.stage_bytes; stage += plan.stage_bytes)
      visit(stage);
  };
  if (decode.constant_weights && plan.trigger_step < 0) ptx::let_next_kernel_start();
  const WarpTask task(plan);
  WeightLoader<kGroups> weights(decode, task, ring);
  if (decode.constant_weights) {
    // A flood of requests would hold up those on which the kernels before this one wait.
    const bool paced = blockIdx.x < plan.paced_blocks;
    for_each_stage([&](int stage) {
      if (paced) ptx::wait_for_copies(plan.window - 1);
      weights.load(stage);
      ptx::commit_copies();
    });
  }
  PrologueRow<T, kNormalizes ? kVectors : 1> prologue(decode, 0);
  if (kNormalizes && decode.constant_weights) prologue.request_weight();
  InputLoader input(decode, task, ring);
  DecodeAccumulator<T, kRows, kGroups> accumulator(decode, task, ring);
  using Epilogue = DecodeEpilogue<T, kRows <= 16 ? 1 : kRows / 16>;
  // More rows leave no registers for the epilogue until the end.
  constexpr bool kEarlyEpilogue = kRows <= 16;
  Epilogue epilogue(decode);

  ptx::wait_for_previous_kernel();
  const auto load_input = [&](int stage) {
    if (!kNormalizes) input.load(stage);
  };
  const auto load = [&](int stage) {
    weights.load(stage);
    load_input(stage);
  };
  if (!decode.constant_weights) {
    if (plan.trigger_step < 0) ptx::let_next_kernel_start();
    if (kNormalizes) prologue.request_weight();
    for_each_stage([&](int stage) {
      load(stage);
      ptx::commit_copies();
    });
  } else if (!kNormalizes) {
    for_each_stage([&](int stage) {
      input.load(stage);
      ptx::commit_copies();
    });
  }
  if (kNormalizes) {
    // Into [steps of k, rows], filled up with zeros for the last step of all splits.
    prologue.run([&](int row, int column, uint4 vector) {
      const int offset = column / kStep * plan.rows * kStepBytes +
                         swizzled(row * kStepVectors + lane_index() % kStepVectors);
      if (column < plan.steps * plan.step_depth)
        *reinterpret_cast<uint4*>(shared + plan.input_offset + offset) = vector;
    });
  }
  if (kEarlyEpilogue) epilogue.request();
  if (kNormalizes) __syncthreads();
  if (decode.gemm.weights_along_n) {
    mainloop<true, kNormalizes>(decode, accumulator, load);
  } else {
    mainloop<false, kNormalizes>(decode, accumulator, load);
  }

  auto* sums = reinterpret_cast<float*>(shared);
  __syncthreads();
  accumulator.hand_over(sums);
  Epilogue last = kEarlyEpilogue ? epilogue : Epilogue(decode);
  if (!kEarlyEpilogue) last.request();
  __syncthreads();
  last.finish(sums);
}

// The prologue alone, for more rows than each block could repeat. A block writes one row of the
// first layer's result. Unlike the row kernel, it lets the chain start early.
template <class T, int kVectors>
__global__ void __launch_bounds__(kDecodeThreads)
    norm_kernel(const __grid_constant__ Decode decode) {
  PrologueRow<T, kVectors> prologue(decode, blockIdx.x);
  const auto begin = [&] {
    ptx::let_next_kernel_start();
    prologue.request_weight();
  };
  if (decode.constant_weights) begin();
  ptx::wait_for_previous_kernel();
  if (!decode.constant_weights) begin();
  const AlignedRows& result = decode.gemm.layer[0].result;
  prologue.run([&](int row, int column, uint4 vector) {
    ptx::store16(result.data + row * result.step + 2 * column, vector, column < decode.gemm.k);
  });
}

template <class T>
const void* norm_address(int vectors) {
  return reinterpret_cast<const void*>(vectors == 1   ? &norm_kernel<T, 1>
                                       : vectors == 2 ? &norm_kernel<T, 2>
                                                      : &norm_kernel<T, NormTeam::kMaxVectors>);
}

template <class T, int kGroups>
auto* kernel_for(const Decode& decode) {
  const int m = decode.plan.rows;
  return m <= 8 ? &decode_kernel < T, kGroups == kMinGroups ? 8 : 16,
         kGroups >
     : m <= 16 ? &decode_kernel<T, 16, kGroups>
     : m <= 32 ? &decode_kernel<T, 32, kGroups>
               : &decode_kernel<T, kMaxDecodeRows, kGroups>;
}

template <class T>
const void* address(const Decode& decode) {
  if (decode.norm.present) {
    return reinterpret_cast<const void*>(
        decode.plan.team.vectors == 1
            ? &decode_kernel<T, 8, kMinGroups, 1>
            : &decode_kernel<T, 8, kMinGroups, NormTeam::kMaxVectorsInPrologue>);
  }
  return reinterpret_cast<const void*>(decode.plan.groups == kMaxGroups
                                           ? kernel_for<T, kMaxGroups>(decode)
                                           : kernel_for<T, kMinGroups>(decode));
}

}  // namespace

const void* decode_norm_kernel_for(const Decode& decode) {
  const int vectors = decode.plan.team.vectors;
  return decode.gemm.dtype == DType::kBFloat16 ? norm_address<__nv_bfloat16>(vectors)
                                               : norm_address<__half>(vectors);
}

const void* decode_kernel_for(const Decode& decode) {
  return decode.gemm.dtype == DType::kBFloat16 ? address<__nv_bfloat16>(decode)
                                               : address<__half>(decode);
}

}  // namespace fused_norm::cuda
