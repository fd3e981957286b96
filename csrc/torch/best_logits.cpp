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

  bool ranks_above(const Entry& other) const {
    if (std::isnan(value) != std::isnan(other.value)) return std::isnan(value);
    return value > other.value || (!(value < other.value) && index < other.index);
  }
};

// `heap` has its lowest candidate in front. Few logits rank above that, so the scan is vectorised.
void offer(std::vector<Entry>& heap, size_t k, std::span<const float> logits, int64_t first) {
  constexpr int kChunk = 32;
  static_assert(kColumnsPerGroup % kChunk == 0);
  constexpr auto kOrder = &Entry::ranks_above;
  for (size_t start = 0; start < logits.size(); start += kChunk) {
    const float* chunk = &logits[start];
    if (heap.size() == k) {
      const float lowest = heap.front().value;
      int below = 0;
      for (int i = 0; i < kChunk; ++i) below += chunk[i] <= lowest ? 1 : 0;
      if (below == kChunk) continue;
    }
    for (int i = 0; i < kChunk; ++i) {
      const Entry candidate{chunk[i], first + static_cast<int64_t>(start) + i};
      if (heap.size() == k) {
        if (!candidate.ranks_above(heap.front())) continue;
        std::ranges::pop_heap(heap, kOrder);
        heap.pop_back();
      }
      heap.push_back(candidate);
      std::ranges::push_heap(heap, kOrder);
    }
  }
}

void take_with_heaps(BestLogits& best, const at::Tensor& logits, int64_t first_column) {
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
    std::vector<Entry> heap;
    for (int64_t row = begin; row < end; ++row) {
      heap.clear();
      // From the lowest up, which is a heap.
      for (int64_t i = (row + 1) * had; i-- > row * had;)
        heap.push_back({old_values[i], old_indices[i]});
      offer(heap, count, std::span(source + row * columns, columns), first_column);
      std::ranges::sort(heap, &Entry::ranks_above);
      for (int64_t i = 0; i < count; ++i) {
        values[row * count + i] = heap[i].value;
        indices[row * count + i] = heap[i].index;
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
  const bool heaps = logits.is_cpu() && logits.scalar_type() == at::kFloat;
  (heaps ? take_with_heaps : take_with_sorts)(*this, logits, first_column);
}

}  // namespace fused_norm
