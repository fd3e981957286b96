#include "torch/best_logits.h"

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <cmath>

#include "torch/head.h"

namespace fused_norm {
namespace {

constexpr int64_t kLogitsPerTask = 1 << 16;  // fewer are scanned before a second thread wakes up

struct Entry {
  float value;
  int64_t index;
};

constexpr auto kRanksAbove = [](const Entry& a, const Entry& b) {
  if (std::isunordered(a.value, b.value) && std::isnan(a.value) != std::isnan(b.value))
    return std::isnan(a.value);
  return a.value > b.value || (!(a.value < b.value) && a.index < b.index);
};

// Leaves the k best of k or more, and returns the lowest of those.
float cut(std::vector<Entry>& list, int64_t k) {
  std::ranges::nth_element(list, list.begin() + (k - 1), kRanksAbove);
  list.resize(k);
  return list.back().value;
}

// Adds to `list` the logits that may be among the k best. Few are, so the scan is vectorised.
void offer(std::vector<Entry>& list, int64_t k, std::span<const float> logits, int64_t first) {
  constexpr int kChunk = 32;
  static_assert(kColumnsPerGroup % kChunk == 0);
  float bound = std::ssize(list) >= k ? cut(list, k) : NAN;  // which nothing is below
  for (int64_t start = 0; start < std::ssize(logits); start += kChunk) {
    const float* chunk = &logits[start];
    int below = 0;
    for (int i = 0; i < kChunk; ++i) below += chunk[i] <= bound ? 1 : 0;
    if (below == kChunk) continue;
    // Without branches, which would be guessed wrongly.
    Entry others[kChunk];
    int count = 0;
    for (int i = 0; i < kChunk; ++i) {
      others[count] = {chunk[i], first + start + i};
      count += chunk[i] <= bound ? 0 : 1;
    }
    list.insert(list.end(), others, others + count);
    if (std::ssize(list) >= 2 * k) bound = cut(list, k);
  }
}

void take_with_lists(BestLogits& best, const at::Tensor& logits, int64_t first_column) {
  const BestLogits before = best;
  const int64_t columns = logits.size(1);
  const int64_t had = before.values.defined() ? before.values.size(1) : 0;
  const int64_t count = std::min(best.k, had + columns);
  best.values = new_output({logits.size(0), count}, at::kFloat, logits);
  best.indices = new_output({logits.size(0), count}, at::kLong, logits);
  const float* source = logits.const_data_ptr<float>();
  const float* old_values = had > 0 ? before.values.const_data_ptr<float>() : nullptr;
  const int64_t* old_indices = had > 0 ? before.indices.const_data_ptr<int64_t>() : nullptr;
  float* values = best.values.mutable_data_ptr<float>();
  int64_t* indices = best.indices.mutable_data_ptr<int64_t>();
  const int64_t grain = ceil_div(kLogitsPerTask, columns);
  at::parallel_for(0, logits.size(0), grain, [&](int64_t begin, int64_t end) {
    std::vector<Entry> list;
    for (int64_t row = begin; row < end; ++row) {
      list.clear();
      for (int64_t i = row * had; i < (row + 1) * had; ++i)
        list.push_back({old_values[i], old_indices[i]});
      offer(list, count, std::span(source + row * columns, columns), first_column);
      cut(list, count);
      std::ranges::sort(list, kRanksAbove);
      for (int64_t i = 0; i < count; ++i) {
        values[row * count + i] = list[i].value;
        indices[row * count + i] = list[i].index;
      }
    }
  });
}

// ATen's topk breaks ties in no known order, which a stable sort does.
std::pair<at::Tensor, at::Tensor> sorted_front(const at::Tensor& values, int64_t k) {
  const auto [sorted, order] = values.sort(/*stable=*/true, -1, /*descending=*/true);
  return {sorted.slice(-1, 0, k), order.slice(-1, 0, k)};
}

// The k largest logits lie in the k groups with the largest maxima, so only those are sorted.
// Groups of about the square root of columns / k make the two sorts equally short.
void take_with_sorts(BestLogits& best, const at::Tensor& logits, int64_t first_column) {
  int64_t size = 1;
  while (size < kColumnsPerGroup && 2 * size * size * best.k <= logits.size(1)) size *= 2;
  const at::Tensor maxima = logits.unflatten(1, {-1, size}).amax(-1);
  const at::Tensor groups = std::get<0>(sorted_front(maxima, best.k).second.sort());
  at::Tensor indices =
      at::arange(size, groups.options()).add(groups.unsqueeze(-1), size).flatten(1);
  at::Tensor values = logits.gather(1, indices);
  indices.add_(first_column);
  if (best.values.defined()) {
    values = at::cat({best.values, values}, 1);
    indices = at::cat({best.indices, indices}, 1);
  }
  const auto [sorted, order] = sorted_front(values, best.k);
  best.values = sorted.contiguous();
  best.indices = indices.gather(1, order);
}

}  // namespace

void BestLogits::take(const at::Tensor& logits, int64_t first_column) {
  const bool lists = logits.is_cpu() && logits.scalar_type() == at::kFloat;
  (lists ? take_with_lists : take_with_sorts)(*this, logits, first_column);
}

}  // namespace fused_norm
