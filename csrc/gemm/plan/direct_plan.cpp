#include "gemm/plan/direct_plan.h"

#include <algorithm>
#include <stdexcept>

#include "core/arithmetic.h"

namespace fused_norm {
namespace {

constexpr int64_t kMaxGridExtent = 65535;
constexpr int64_t kMaxExtent = 1 << 27;  // offsets along a row are 32 bits wide
constexpr int kLeastWarps = 4;           // of a block: one for each scheduler

// Estimates are in microseconds, fitted to an H200; `fused_norm.benchmarks.planners` measures them
// again. They only have to rank the plans.
double operand_bytes(const DirectProblem& p) {
  return static_cast<double>(p.batch * (p.m + p.n)) * static_cast<double>(p.k * p.element_size);
}

// cuBLAS fills a pipeline, and for a long k adds a second kernel that joins its parts. It has slow
// kernels for several rows of float32, and for an n that is no multiple of 8.
double library_time(const DirectProblem& p) {
  const auto k = static_cast<double>(p.k);
  const double flops = 2 * static_cast<double>(p.batch * p.m * p.n) * k;
  const double depth = std::min(k, 4096.0) / 1000;
  if (p.element_size == 4)
    return 2 + (p.m > 1 ? 2.3 + 1.15 * depth : 0) + operand_bytes(p) / 2.6e6 + flops / 6e7;
  const double ragged = p.batch * p.m > 1 && p.n % 8 != 0 ? 1.4 + k / 1330 : 0;
  return 2.8 + 0.4 * depth + ragged + operand_bytes(p) / 3.6e6 + flops / 9.5e8;
}

DirectPlan shape(const DirectProblem& p, DirectTile tile, const DeviceFacts& device,
                 const DirectRequest& request) {
  const int64_t rows = DirectTile::rows(p.element_size);
  const int64_t columns = tile.columns();
  const int64_t tiles = p.batch * ceil_div(p.m, rows) * ceil_div(p.n, columns);
  const int64_t chunks = ceil_div(p.k * p.element_size, tile.chunk_bytes());
  // Warps divide k until the card is full.
  const int64_t room = int64_t{DirectTile::kMaxWarps} * device.multiprocessors / tiles;
  const int splits = request.splits.value_or(
      static_cast<int>(std::clamp<int64_t>(std::min(chunks, room), 1, DirectTile::kMaxWarps)));

  // A launch; the operands from memory; what a multiprocessor's tiles read of them; a load's
  // latency for each chunk of each wave, of which the narrow tile's hold twice the warps; and the
  // stores.
  const int64_t each = ceil_div(tiles, device.multiprocessors);
  const auto bytes =
      static_cast<double>((std::min(rows, p.m) + std::min(columns, p.n)) * p.k * p.element_size);
  const int64_t waves = ceil_div(each * splits, DirectTile::kMaxWarps * 2 / tile.fragments);
  const double time =
      0.6 + operand_bytes(p) / 5.6e6 + static_cast<double>(each) * bytes / 1.2e5 +
      0.1 * static_cast<double>(waves) * static_cast<double>(ceil_div(chunks, splits)) +
      0.012 * static_cast<double>(each * splits * tile.fragments);
  return {tile, splits, tiles > device.multiprocessors ? ceil_div(kLeastWarps, splits) : 1, time};
}

}  // namespace

std::optional<DirectPlan> plan_direct(const DirectProblem& problem, const DeviceFacts& device,
                                      const DirectRequest& request) {
  const auto [batch, m, n, k, element_size] = problem;
  if (!device.hopper || std::min({batch, m, n, k}) < 1 || std::max(batch, m) > kMaxGridExtent ||
      std::max(n, k) > kMaxExtent)
    return {};
  const int fragments = request.fragments.value_or(1);
  const int splits = request.splits.value_or(1);
  if (fragments < 1 || fragments > DirectTile::kMaxFragments || splits < 1 ||
      splits > DirectTile::kMaxWarps)
    throw std::invalid_argument("no kernel runs the requested direct GEMM");
  const DirectPlan best = std::ranges::min(
      {shape(problem, {fragments}, device, request),
       shape(problem, {request.fragments.value_or(DirectTile::kMaxFragments)}, device, request)},
      {}, &DirectPlan::time);
  if (!request.direct.value_or(best.time < library_time(problem))) return {};
  return best;
}

}  // namespace fused_norm
