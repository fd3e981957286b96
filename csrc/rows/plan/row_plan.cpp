#include "rows/plan/row_plan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <format>
#include <stdexcept>
#include <utility>

#include "core/arithmetic.h"
#include "rows/plan/across_plan.h"
#include "rows/plan/shaping.h"

namespace fused_norm {
namespace {

constexpr int kMaxWarpsPerBlock = kMaxThreadsPerBlock / kWarpSize;
constexpr int kMaxStreamingThreads = 512;
constexpr int64_t kMiB = 1 << 20;

int vector_length(Access access, int element_size) {
  return access <= Access::kShifted ? kVectorBytes / element_size : kMixedVectorLength;
}

Variant variant_of(const RowProblem& problem, Access access, int vectors, Scope scope,
                   bool streaming = false) {
  return {access,       vector_length(access, problem.element_size),
          vectors,      scope,
          streaming,    problem.most_streams,
          problem.heavy};
}

bool serves(const Variant& variant, const RowProblem& problem, bool staged) {
  const bool general = problem.uncommon || variant.detail() == Detail::kNone;
  return variant.exists() && (!general || staged || variant.has_general_kernel());
}

int warps_per_multiprocessor(const Variant& variant, Options options) {
  constexpr int kSchedulers = 4;
  constexpr int kRegistersPerScheduler = 16384;
  return kRegistersPerScheduler / (variant.registers(options) * kWarpSize) * kSchedulers;
}

int warps_per_block(const Variant& variant) {
  return std::min(kMaxWarpsPerBlock, warps_per_multiprocessor(variant, Options::kAny));
}

// The widest row that stays in registers at this many vectors a thread.
int64_t capacity(const RowProblem& problem, const DeviceFacts& device, Access access, int vectors) {
  const Variant variant = variant_of(problem, access, vectors,
                                     device.max_cluster > 1 ? Scope::kCluster : Scope::kBlock);
  const int64_t warps = std::min(kMaxWarpsPerRow, device.max_cluster * warps_per_block(variant));
  return serves(variant, problem, false) ? warps * kWarpSize * vectors * variant.vector_length : 0;
}

bool fits_in_registers(Access access, const RowProblem& problem, const DeviceFacts& device) {
  return std::ranges::any_of(std::array{1, kUsualVectors, 8}, [&](int vectors) {
    return problem.width <= capacity(problem, device, access, vectors);
  });
}

bool can_stage(const RowProblem& problem, const DeviceFacts& device) {
  return device.hopper && problem.dense_outputs > 0 && problem.plain_parameters;
}

// Shapes a launch whose rows stay in registers. The thresholds were measured on an H100 and an
// H200; `fused_norm.benchmarks.planners` measures them again.
class ResidentPlanner {
 public:
  ResidentPlanner(Access access, const RowProblem& problem, const DeviceFacts& device)
      : access_(access),
        problem_(problem),
        device_(device),
        row_vectors_(
            static_cast<int>(ceil_div(problem.width, vector_length(access, problem.element_size)))),
        latency_bound_(fits_at_once(most_waiting_threads()) ||
                       problem.rows * device.max_cluster <= device.multiprocessors) {}

  void shape(RowPlan& plan, const PlanRequest& request) const {
    shape(plan, request.vectors.value_or(choose_vectors()), request);
    // Other counts are compiled only for some scopes and specialisations.
    if (!serves(variant_of(problem_, access_, plan.vectors, plan.scope()), problem_, plan.staged()))
      shape(plan, kUsualVectors, request);
    choose_prefetch(plan);
  }

 private:
  void shape(RowPlan& plan, int vectors, const PlanRequest& request) const {
    plan = {.access = access_, .vectors = vectors};
    const int threads = threads_for(plan.vectors);
    if (threads <= kWarpSize && request.cluster.value_or(1) == 1) {
      plan.threads = threads;
      // Many small blocks start slowly.
      const bool many = plan.vectors == 1 && !fits_at_once(2 * kSharedBlock);
      plan.rows_per_block = request.block.value_or(kSharedBlock * (many ? 2 : 1)) / threads;
    } else {
      const int warps = ceil_div(threads, kWarpSize);
      plan.cluster = request.cluster.value_or(
          latency_bound_ ? spreading_cluster(warps) : packing_cluster(warps, plan.vectors));
      plan.threads = ceil_div(warps, plan.cluster) * kWarpSize;
    }
    stage(plan, request);
  }

  int64_t read_per_row() const { return problem_.width * problem_.element_size * problem_.streams; }

  int threads_for(int vectors) const {
    const int threads = ceil_div(row_vectors_, vectors);
    if (threads > kWarpSize) return ceil_div(threads, kWarpSize) * kWarpSize;
    return static_cast<int>(power_of_two_above(std::max(threads, vectors)));
  }

  // Whether so many threads on each multiprocessor hold all rows, at one vector each.
  bool fits_at_once(int threads) const {
    return problem_.rows * threads_for(1) <= int64_t{device_.multiprocessors} * threads;
  }

  // On a multiprocessor. Beyond this, issuing the instructions takes longer than waiting. It comes
  // later for rows that need no barrier or keep a small one anyway, and sooner for those that more
  // vectors would spare one.
  int most_waiting_threads() const {
    if (row_vectors_ <= kWarpSize) return 1024;
    if (access_ != Access::kAligned) return 512;
    if (row_vectors_ <= 2 * kWarpSize) return 256;
    return row_vectors_ > 3 * kWarpSize && row_vectors_ <= 8 * kWarpSize ? 640 : 512;
  }

  bool exists(int vectors) const {
    const Scope scope = threads_for(vectors) <= kWarpSize ? Scope::kWarp : Scope::kBlock;
    return variant_of(problem_, access_, vectors, scope).exists();
  }
  bool holds_row(int vectors) const {
    return problem_.width <= capacity(problem_, device_, access_, vectors);
  }

  int choose_vectors() const {
    if (access_ == Access::kElements) return 1;
    // Eight pay from the width at which even they need a cluster or, with more streams, a large
    // one.
    const int least = kMaxThreadsPerBlock * (problem_.most_streams == 1 ? 1 : 2);
    bool eight_pay = !latency_bound_ && threads_for(8) > least;
    // In half precision they halve the waves, if there are several, at little cost in occupancy.
    if (vector_length(access_, problem_.element_size) == 8)
      eight_pay = threads_for(8) >= 512 && !fits_at_once(900 * kUsualVectors);
    if (holds_row(8) && (eight_pay || !holds_row(kUsualVectors))) return 8;
    // The few lanes of a narrow row would each store to a sector of their own.
    if (access_ == Access::kMixed && problem_.width % 4 != 0 && problem_.width < kNarrow) return 1;
    if (latency_bound_) return fewest_vectors();
    return access_ == Access::kAligned && threads_for(2) <= 512 ? vectors_by_waves()
                                                                : throughput_vectors();
  }

  int vectors_by_waves() const {
    // A single wave still waits mostly on each thread's own chain of instructions. With few bytes
    // a thread that holds for longer, unless four vectors spare the row its barrier.
    const bool in_warp = threads_for(3) <= kWarpSize;
    if (!in_warp && problem_.streams == 1 && !problem_.quantizes && fits_at_once(2400))
      return threads_for(kUsualVectors) <= kWarpSize ? kUsualVectors : 2;
    if (fits_at_once(1024)) return in_warp ? 3 : 2;
    // With two streams, shorter threads make more waves, whose reads and writes then overlap.
    const int vectors = throughput_vectors();
    if (vectors == 3 || problem_.streams == 1 || problem_.heavy ||
        problem_.options == Options::kAny || !fits_at_once(4096) || threads_for(2) > 256)
      return vectors;
    const bool one = problem_.element_size == 4 && row_vectors_ > kWarpSize && row_vectors_ <= 288;
    return one ? 1 : std::min(vectors, 2);
  }

  int fewest_vectors() const {
    // Beyond this, the exchange between warps costs more than shorter threads save, which for a
    // heavy operation is more.
    const int in_cluster = problem_.heavy ? 5120 : 2048;
    const int most = device_.max_cluster > 1 ? in_cluster : 512;
    if (holds_row(1) && threads_for(1) <= most) return 1;
    return exists(2) && threads_for(2) <= 512 ? 2 : kUsualVectors;
  }

  // Instructions for each vector of the row, in units of what one vector itself takes: a thread
  // also runs a fixed number, and idle lanes run as many as the others.
  double issue_cost(int vectors) const {
    const double fixed = access_ == Access::kAligned ? 1.2 : 2.5;
    return threads_for(vectors) * (vectors + fixed) / row_vectors_;
  }

  // Fewer vectors a thread reach memory in a better order, which is worth up to 5%, as long as the
  // multiprocessors can issue the instructions and start the blocks in time.
  bool keeps_up(int vectors) const {
    const double slack = DeviceFacts{}.bytes_per_clock / device_.bytes_per_clock;
    const double one_stream = problem_.most_streams == 1 ? 2.25 : 1.62;
    const double budget = (problem_.streams > 1 ? 2.9 : one_stream) *
                          (problem_.element_size == 4 ? 1.35 : 1) *
                          (problem_.options == Options::kAny || problem_.heavy ? 0.8 : 1);
    const int threads = threads_for(vectors);
    const double moved = 2.0 * problem_.streams * row_vectors_ * kVectorBytes;
    return issue_cost(vectors) <= budget * slack &&
           (threads <= kWarpSize || (vectors > 1 && threads <= 256 && moved * slack >= 4000));
  }

  int throughput_vectors() const {
    // A launch of a few waves gains more from having all its loads under way at once.
    const bool long_launch = problem_.rows * read_per_row() > 32 * kMiB;
    for (const int vectors : {1, 2}) {
      if (long_launch && access_ == Access::kAligned && keeps_up(vectors)) return vectors;
    }
    int best = kUsualVectors;
    for (const int vectors : {3, 2, 1}) {
      if (!exists(vectors) || threads_for(vectors) > (vectors == 1 ? 2 : 256)) continue;
      if (issue_cost(vectors) < issue_cost(best) * (long_launch ? 1 : 0.95)) best = vectors;
    }
    // Staged, two streams of four vectors take too much shared memory, and one wave too long.
    const bool halves = access_ == Access::kShifted && can_stage(problem_, device_) &&
                        (problem_.streams > 1 || fits_at_once(2048)) && problem_.width < kNarrow;
    return best == kUsualVectors && halves ? 2 : best;
  }

  // For few rows: blocks of four warps, one for each scheduler, while multiprocessors are free.
  // For few warps, the cluster's exchange costs more than it saves.
  int spreading_cluster(int warps) const {
    const int free = static_cast<int>(device_.multiprocessors / problem_.rows);
    int wanted =
        warps <= (free > 2 ? 8 : 12) ? 1 : std::min(ceil_div(warps, 4), warps <= 64 ? 8 : 16);
    if (wanted > free) {
      // Clusters that nearly fill the card fit only as powers of two, or two blocks deep.
      wanted = power_of_two_below(std::max(free, 1));
      if (free > 2 && warps > 8 * wanted) wanted *= 2;
    }
    return std::min(std::max(wanted, ceil_div(warps, 16)), device_.max_cluster);
  }

  // For many rows: the cluster that keeps the most working warps on a multiprocessor.
  int packing_cluster(int warps, int vectors) const {
    if (warps <= (vectors <= 2 && problem_.rows <= device_.multiprocessors ? 16 : 9)) return 1;
    const Variant variant = variant_of(problem_, access_, vectors, Scope::kBlock);
    const int room = warps_per_multiprocessor(variant, problem_.options);
    // About one wave ends with its fullest multiprocessor, and small blocks spread most evenly.
    if (vectors > 2 && problem_.rows * warps * 4 <= int64_t{room} * device_.multiprocessors * 5) {
      const int most = std::min(power_of_two_below((warps - 1) / 3), device_.max_cluster);
      return ceil_div(warps, ceil_div(warps, most));
    }
    // Two large blocks on a multiprocessor lose less than a small cluster's exchange costs.
    if (vectors == kUsualVectors && warps <= 14 && 2 * warps <= room) return 1;
    const int least = vectors == 1 ? 8 : 4;  // warps, whose work outlasts a block's start
    int best = device_.max_cluster;
    double best_score = 0;
    for (int cluster = 1; cluster <= device_.max_cluster; ++cluster) {
      const int per_block = ceil_div(warps, cluster);
      if (per_block < least || per_block > warps_per_block(variant) ||
          per_block * cluster > kMaxWarpsPerRow)
        continue;
      const int blocks = room / per_block;
      // A cluster lies within about 16 multiprocessors. It may waste some with a block on each, or
      // with two if it is large.
      const bool packs = blocks > (cluster > 8 ? 2 : 1);
      const double taken = packs ? cluster : 16.0 / std::floor(16.0 / cluster);
      // Few blocks load and compute in step, and large clusters are hard to place.
      const double score = blocks * warps / taken * (1 - 0.3 / blocks) * (1 - 0.007 * taken);
      if (score >= best_score) {
        best = cluster;
        best_score = score;
      }
    }
    return best;
  }

  void stage(RowPlan& plan, const PlanRequest& request) const {
    const bool possible = can_stage(problem_, device_) && access_ == Access::kShifted &&
                          plan.scope() == Scope::kWarp &&
                          plan.threads * plan.rows_per_block == kSharedBlock;
    // Wider rows have few partial sectors, and would leave room for too few blocks.
    // Heavy kernels, which realign more, gain for longer. The others gain nothing where the
    // result's rows are aligned.
    const int inboxes = plan.threads * plan.vectors * problem_.streams;
    const bool ragged = problem_.width * problem_.element_size % kVectorBytes != 0;
    const bool pays = problem_.heavy
                          ? inboxes < 2 * kWarpSize * kUsualVectors
                          : inboxes < kWarpSize * kUsualVectors && (ragged || problem_.uncommon);
    const bool must =
        !serves(variant_of(problem_, access_, kUsualVectors, Scope::kWarp), problem_, false);
    if (!possible || !request.staged.value_or(pays || must)) return;
    // Rows and slabs start anywhere within a vector.
    Staging& staging = plan.staging;
    staging.inbox_bytes = (plan.threads * plan.vectors + 1) * kVectorBytes;
    staging.first_slab =
        (Staging::kParameters + problem_.streams * plan.rows_per_block) * staging.inbox_bytes;
    const auto row_bytes = static_cast<int>(problem_.width * problem_.element_size);
    staging.slab_bytes =
        (ceil_div(plan.rows_per_block * row_bytes, kVectorBytes) + 1) * kVectorBytes;
    plan.shared_bytes = staging.first_slab + problem_.dense_outputs * staging.slab_bytes;
  }

  // As measured on an H200.
  bool starves_fast_memory() const {
    if (device_.bytes_per_clock < 1.2 * DeviceFacts{}.bytes_per_clock ||
        access_ != Access::kAligned)
      return false;
    if (problem_.streams == 1) return !problem_.heavy && read_per_row() >= 1024;
    return problem_.element_size == 2 && read_per_row() >= 8192 &&
           (problem_.heavy || problem_.rows * read_per_row() > 64 * kMiB);
  }

  void choose_prefetch(RowPlan& plan) const {
    const int64_t row_bytes = read_per_row();
    const int64_t bytes = problem_.rows * row_bytes;
    if (bytes <= 2 * kMiB) return;
    if (bytes <= 16 * kMiB) {
      // A wave or two: each row is asked for while the previous kernel drains.
      if (row_bytes >= (access_ == Access::kAligned ? 128 : 512)) plan.prefetch_rows = 0;
    } else if (plan.cluster > 1 ||
               (problem_.streams == 1 && row_bytes >= (problem_.heavy ? 2048 : 4096)) ||
               (access_ == Access::kShifted && row_bytes >= 2048) || starves_fast_memory()) {
      // These have too few loads in flight by themselves. Further ahead measured slower.
      plan.prefetch_rows = static_cast<int>(ceil_div(4 * kMiB, row_bytes));
    }
  }

  Access access_;
  const RowProblem& problem_;
  const DeviceFacts& device_;
  int row_vectors_;
  bool latency_bound_;
};

void shape_streaming(RowPlan& plan, const RowProblem& problem, const DeviceFacts& device,
                     const PlanRequest& request) {
  generalize(plan);
  const int64_t wanted =
      power_of_two_above(ceil_div(problem.width, kMixedVectorLength * plan.vectors));
  plan.threads = static_cast<int>(
      std::clamp<int64_t>(wanted, plan.vectors, request.block.value_or(kMaxStreamingThreads)));
  const int most = plan.access == Access::kDouble ? 1 : device.max_cluster;
  plan.cluster = request.cluster.value_or(
      static_cast<int>(std::clamp<int64_t>(wanted / plan.threads, 1, most)));
  // Only float64 has rows so narrow that a warp streams them.
  if (plan.access != Access::kDouble) plan.threads = std::max(plan.threads, 2 * kWarpSize);
  if (plan.threads <= kWarpSize) plan.rows_per_block = kSharedBlock / plan.threads;
}

// Whether unaligned rows are better moved element by element than realigned.
bool are_few_or_narrow(const RowProblem& problem, const DeviceFacts& device) {
  const bool realigning_is_slow =
      problem.wide_parameters ||
      (problem.heavy && !problem.quantizes && problem.element_size == 4) ||
      ((problem.heavy || problem.uncommon || problem.element_size * problem.streams >= 8) &&
       !can_stage(problem, device));
  // In half precision, a whole warp of element loads for each row is slower still.
  const bool halves = problem.element_size == 2 && !problem.heavy && !problem.wide_parameters;
  const int64_t narrow = halves ? kNarrow / 2 : kNarrow;
  if (problem.width < (realigning_is_slow ? narrow : 16)) return true;
  if (problem.width > capacity(problem, device, Access::kElements, 1) ||
      (problem.width > 16384 && !problem.heavy)) {
    return false;
  }
  // Heavy kernels realign more slowly, but so do single bytes get stored.
  const int heavy_limit = problem.quantizes ? 4500 : 6000;
  // A wide row also pays for its many warps' exchange.
  const int64_t cost = problem.rows * problem.width * ceil_div(problem.width, 6144);
  return cost <= int64_t{device.multiprocessors} * (problem.heavy ? heavy_limit : 3600);
}

Access choose_access(const RowProblem& problem, const DeviceFacts& device,
                     const PlanRequest& request) {
  Access access = std::max(problem.access, request.access.value_or(problem.access));
  if (access == Access::kShifted && !request.access && are_few_or_narrow(problem, device))
    access = Access::kElements;
  if (access == Access::kShifted && problem.wide_parameters) access = Access::kMixed;
  // In float32, heavy kernels realign only by staging, which pays for up to three vectors a thread.
  if (access == Access::kShifted && problem.heavy && problem.element_size == 4) {
    const bool allowed =
        request.staged.value_or(true) && !request.block && request.cluster.value_or(1) == 1;
    if (allowed && can_stage(problem, device) && problem.width <= 3 * kNarrow) return access;
  }
  return fits_in_registers(access, problem, device) ? access : std::max(access, Access::kMixed);
}

bool runs(const RowPlan& plan, const RowProblem& problem, const DeviceFacts& device) {
  const auto power_of_two = [](int n) { return std::has_single_bit(static_cast<unsigned>(n)); };
  const Variant variant =
      variant_of(problem, plan.access, plan.vectors, plan.scope(), plan.streaming);
  const int block = plan.threads * plan.rows_per_block;
  const int team = plan.threads * plan.cluster;
  const bool across_runs =
      !problem.grouped && block <= kMaxAcrossThreads && power_of_two(plan.rows_per_block) &&
      (plan.cluster == 1 ||
       (power_of_two(plan.threads) && plan.cluster <= plan.threads && block > kWarpSize));
  return serves(variant, problem, plan.staged()) && plan.cluster <= device.max_cluster &&
         block > 0 && block % kWarpSize == 0 && block <= warps_per_block(variant) * kWarpSize &&
         team <= kMaxWarpsPerRow * kWarpSize && (!plan.across || across_runs) &&
         (plan.streaming ? power_of_two(team)
                         : int64_t{team} * plan.vectors * variant.vector_length >= problem.width);
}

}  // namespace

RowPlan plan_rows(const RowProblem& problem, const DeviceFacts& device,
                  const PlanRequest& request) {
  if (request.vectors.value_or(1) < 1 || request.cluster.value_or(1) < 1 ||
      request.across.value_or(0) < 0 || request.block.value_or(kWarpSize) < kWarpSize) {
    throw std::invalid_argument("a requested plan needs positive counts and at least a warp");
  }
  RowPlan plan;
  plan.access = choose_access(problem, device, request);
  plan.streaming = request.streaming.value_or(plan.access >= Access::kMixed &&
                                              !fits_in_registers(plan.access, problem, device));
  if (const int rows = request.across.value_or(rows_across(problem, device)); rows > 0) {
    shape_across(plan, rows, problem, device, request);
  } else if (plan.streaming) {
    shape_streaming(plan, problem, device, request);
  } else {
    ResidentPlanner(plan.access, problem, device).shape(plan, request);
  }
  plan.prefetch_rows = request.prefetch_rows.value_or(plan.prefetch_rows);
  if (!runs(plan, problem, device))
    throw std::invalid_argument("no kernel runs " + to_string(plan));
  return plan;
}

std::string to_string(const RowPlan& plan) {
  constexpr std::array kAccessNames{"aligned", "shifted", "elements", "mixed", "double"};
  return std::format(
      "{} {}{}{} vectors={} threads={} cluster={} rows_per_block={} prefetch_rows={}",
      kAccessNames.at(std::to_underlying(plan.access)), plan.streaming ? "streaming" : "resident",
      plan.across ? " across" : "", plan.staged() ? " staged" : "", plan.vectors, plan.threads,
      plan.cluster, plan.rows_per_block, plan.prefetch_rows);
}

}  // namespace fused_norm
