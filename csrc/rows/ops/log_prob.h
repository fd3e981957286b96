// One token's log-probability and entropy, gathered from slices of the vocabulary.
#pragma once

#include <cfloat>

#include "rows/ops/softmax.h"

namespace fused_norm {

// From each slice's partials to the results.
struct LogProbMerge {
  const Partial* partials;  // [slices, tokens]
  const int64_t* targets;   // null if log_probs is
  float* log_probs;         // these three may be null
  float* entropies;
  float* log_sum_exps;
  int64_t tokens;
  int64_t slices;
  int64_t vocabulary;
  int64_t ignore_index;

  FN_KERNEL void finish(int64_t token, const Partial& all) const {
    const auto [maximum, sum] = all.totals;
    const float log_sum = std::log(divisor_for(sum, NAN));
    if (log_probs != nullptr) {
      const int64_t target = targets[token];
      const bool valid = target >= 0 && target < vocabulary;
      const float log_prob = valid ? (all.target - maximum) - log_sum : NAN;
      log_probs[token] = target == ignore_index ? 0 : log_prob;
    }
    if (entropies != nullptr) entropies[token] = log_sum - all.weighted / kNaturalRate / sum;
    if (log_sum_exps != nullptr) log_sum_exps[token] = log_sum_exp(maximum, sum);
  }
};

// The row operation that reduces a slice of logits in memory to partials.
struct LogProb : BareRowOperation {
  enum Slot : int {
    kLogits,
    kBias,  // of the logits' dtype
    kTarget = kFirstStatistic,
    kPartial,  // absent if the slice is the whole vocabulary, and `merge` is finished at once
    kFactor,   // positive; multiplies the row's logits last
  };
  enum Option : int {
    kEntropy = kMaxOperands,
    kCaps,
    kKeepsLogits,  // they are written over kLogits, which then has no kTarget
  };
  static constexpr int kStreamedInputs = 1;
  static constexpr int kOutputs = 0;
  static constexpr Specialization kSpecializations[] = {
      Specialization{~bits_of(kBias, kPartial, kEntropy), bits_of(kLogits, kTarget)}};

  Constant scale;
  int64_t first_column = 0;
  Rows rows;
  LogProbMerge merge{};
  SoftCap cap;

  template <class Io, class Tile = typename Io::Tile>
  FN_KERNEL Tile load(const Io& io) const {
    Tile logits = io.read(io.request(kLogits));
    if (io.has(kBias)) logits = logits + io.read(io.request_shared(kBias));
    return scaled(io, logits);
  }

  template <class Row>
  FN_KERNEL void run(Row& row) const {
    using Real = typename Row::Real;
    using Tile = typename Row::Tile;
    Real maximum = row.reduce(Max{}, [](const Tile& x) { return x; });
    const Real factor = row.has(kFactor) ? row.statistic(kFactor) : 1;
    if (row.has(kFactor)) row.rebase(factor, 0);
    maximum *= factor;
    const Tile shift(shift_for(maximum));
    const Real sum = row.reduce(Sum{}, [&](const Tile& x) { return Row::exp(x - shift); });
    const auto weigh = [&](const Tile& x) {
      return Row::exp(x - shift) * Row::at_least(x - shift, -FLT_MAX);
    };
    const Real weighted = row.has(kEntropy) ? row.reduce(Sum{}, weigh) : 0;
    if (row.has(kKeepsLogits))
      row.finish([](const auto& io, const Tile& x, int) { io.write(kLogits, x); });
    if (!row.leads()) return;

    const int64_t column = row.has(kTarget) ? *at<const int64_t>(kTarget, row) - first_column : -1;
    Real target = 0;
    if (column >= 0 && column < rows.width) {
      target = at<const Real>(kLogits, row)[column];
      if (row.has(kBias)) target += at<const Real>(kBias, row)[column];
      target = Row::first(scaled(row, Tile(target))) * factor;
    }
    const Partial partial{{static_cast<float>(maximum), static_cast<float>(sum)},
                          static_cast<float>(weighted * kNaturalRate),
                          static_cast<float>(target)};
    if (row.has(kPartial)) {
      *at<Partial>(kPartial, row) = partial;
    } else {
      merge.finish(row.position().at[0], partial);
    }
  }

 private:
  // `math` is an Io or a Row.
  template <class Math, class Tile>
  FN_KERNEL Tile scaled(const Math& math, const Tile& logits) const {
    const Tile product = logits * Tile(scale.as<typename Math::Real>());
    return math.has(kCaps) ? cap.apply<Math>(product) : product;
  }

  template <class T, class Row>
  FN_KERNEL T* at(int slot, const Row& row) const {
    return reinterpret_cast<T*>(rows.address(slot, row.position()));
  }
};

// With any of the features, and compiled apart for the same reason as CappedSoftmax.
struct GeneralLogProb : LogProb {
  static constexpr Specialization kSpecializations[] = {{bits_of(kLogits), bits_of(kLogits)}};
};

}  // namespace fused_norm
