#include "plan/row_plan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>

#include "core/arithmetic.h"

namespace fused_norm {
namespace {

int vector_length(Access access, int element_size) {
  return access <= Access::kShifted ? kVectorBytes / element_size : kMixedVectorLength;
}

int64_t power_of_two_above(int64_t n) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(n)));
}

bool fits_in_registers(int64_t row_vectors, const DeviceFacts& device) {
  const int warps = std::min(kMaxWarpsPerRow, device.max_cluster * kMaxThreadsPerBlock / kWarpSize);
  return row_vectors <= int64_t{warps} * kWarpSize * kMaxVectorsPerThread;
}

void shape_resident(RowPlan& plan, const RowProblem& problem, const DeviceFacts& device,
                    const PlanRequest& request) {
  const int64_t row_vectors =
      ceil_div(problem.width, vector_length(plan.access, problem.element_size));
  const bool few = problem.rows * row_vectors <= int64_t{device.multiprocessors} * 1024;
  int vectors = few ? 1 : (row_vectors <= 512 ? 2 : 4);
  while (vectors < kMaxVectorsPerThread && row_vectors > int64_t{vectors} * 1024) vectors *= 2;
  plan.vectors = request.vectors.value_or(vectors);

  const int64_t threads = ceil_div(row_vectors, plan.vectors);
  if (threads <= kWarpSize && request.cluster.value_or(1) == 1) {
    plan.threads = static_cast<int>(std::max<int64_t>(power_of_two_above(threads), plan.vectors));
    plan.rows_per_block = request.block.value_or(few ? kWarpSize : 128) / plan.threads;
    return;
  }
  const int64_t warps = ceil_div(threads, kWarpSize);
  const int64_t cluster = warps <= 16 ? 1 : power_of_two_above(ceil_div(warps, 8));
  plan.cluster =
      request.cluster.value_or(static_cast<int>(std::min<int64_t>(cluster, device.max_cluster)));
  plan.threads = static_cast<int>(std::min<int64_t>(ceil_div(warps, plan.cluster), 64)) * kWarpSize;
}

void shape_streaming(RowPlan& plan, const RowProblem& problem, const DeviceFacts& device,
                     const PlanRequest& request) {
  plan.access = std::max(plan.access, Access::kMixed);
  plan.vectors = plan.access == Access::kDouble ? 1 : kMaxVectorsPerThread;
  const int64_t wanted =
      power_of_two_above(ceil_div(problem.width, kMixedVectorLength * plan.vectors));
  plan.threads = static_cast<int>(
      std::clamp<int64_t>(wanted, plan.vectors, request.block.value_or(kMaxThreadsPerBlock / 2)));
  plan.cluster = request.cluster.value_or(
      static_cast<int>(std::clamp<int64_t>(wanted / plan.threads, 1, device.max_cluster)));
  if (plan.cluster > 1) plan.threads = std::max(plan.threads, kWarpSize);
  if (plan.threads <= kWarpSize && plan.cluster == 1) plan.rows_per_block = 128 / plan.threads;
}

bool runs(const RowPlan& plan, const DeviceFacts& device) {
  const auto power_of_two = [](int n) { return std::has_single_bit(static_cast<unsigned>(n)); };
  const int block = plan.threads * plan.rows_per_block;
  return power_of_two(plan.vectors) && plan.vectors <= kMaxVectorsPerThread &&
         plan.cluster <= device.max_cluster && block > 0 && block % kWarpSize == 0 &&
         block <= kMaxThreadsPerBlock &&
         plan.threads * plan.cluster <= kMaxWarpsPerRow * kWarpSize &&
         (plan.streaming ? power_of_two(plan.threads * plan.cluster)
                         : plan.access != Access::kDouble);
}

}  // namespace

Access classify(const Rows& rows) {
  const DType dtype = rows.dtype(0);
  Access access = Access::kAligned;
  auto address_bits = static_cast<uint64_t>(rows.width * size_of(dtype));
  for (int slot = 0; slot < kFirstStatistic; ++slot) {
    if (!rows.features.has(slot)) continue;
    if (rows.dtype(slot) == DType::kFloat64) return Access::kDouble;
    if (rows.dtype(slot) != dtype || rows.column_step[slot] != size_of(dtype)) {
      access = Access::kMixed;
    }
    address_bits |= reinterpret_cast<uintptr_t>(rows.operand[slot].data);
    for (const uint32_t step : rows.operand[slot].step) address_bits |= step;
  }
  return std::max(access, address_bits % kVectorBytes == 0 ? Access::kAligned : Access::kShifted);
}

RowPlan plan_rows(const RowProblem& problem, const DeviceFacts& device,
                  const PlanRequest& request) {
  if (request.vectors.value_or(1) < 1 || request.cluster.value_or(1) < 1 ||
      request.block.value_or(kWarpSize) < kWarpSize) {
    throw std::invalid_argument("a requested plan needs positive counts and at least a warp");
  }
  RowPlan plan;
  plan.access = std::max(problem.access, request.access.value_or(problem.access));
  const int64_t row_vectors =
      ceil_div(problem.width, vector_length(plan.access, problem.element_size));
  plan.streaming = request.streaming.value_or(plan.access == Access::kDouble ||
                                              !fits_in_registers(row_vectors, device));
  if (plan.streaming) {
    shape_streaming(plan, problem, device, request);
  } else {
    shape_resident(plan, problem, device, request);
  }
  plan.prefetch_rows = request.prefetch_rows.value_or(-1);
  plan.general = request.general.value_or(false);
  plan.trigger = request.trigger.value_or(2);
  if (!runs(plan, device)) throw std::invalid_argument("no kernel runs " + to_string(plan));
  return plan;
}

std::string to_string(const RowPlan& plan) {
  constexpr std::array kAccessNames{"aligned", "shifted", "mixed", "double"};
  return std::string(kAccessNames.at(static_cast<size_t>(plan.access))) +
         (plan.streaming ? " streaming" : " resident") +
         " vectors=" + std::to_string(plan.vectors) + " threads=" + std::to_string(plan.threads) +
         " cluster=" + std::to_string(plan.cluster) +
         " rows_per_block=" + std::to_string(plan.rows_per_block) +
         " prefetch_rows=" + std::to_string(plan.prefetch_rows);
}

}  // namespace fused_norm
