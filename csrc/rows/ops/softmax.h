// Softmax and log-softmax as a row operation; see norm.h for what that is.
#pragma once

#include <cmath>

#include "core/online_softmax.h"
#include "rows/ops/bare.h"
#include "rows/ops/soft_cap.h"

namespace fused_norm {

struct Softmax : BareRowOperation {
  enum Slot : int {
    kInput,
    kResult,
    kBias,
    kMask,
    // Causal masking keeps what has kKey <= kQuery. Their addresses are indices, and never read.
    kQuery,
    kKey,
    kMaximum = kFirstStatistic,
    kLogSumExp,
  };
  enum Option : int {
    kScales = kMaxOperands,  // set with any bias or mask too, which halves the specialisations
    kLog,
    kCaps,
    kTransposedCausal,  // the columns do not run along the keys
  };
  static constexpr int kStreamedInputs = 1;
  static constexpr int kOutputs = 1;

  static constexpr Specialization kPlain{~0U, bits_of(kInput, kResult)};
  static constexpr Specialization kGeneral{kPlain.set | bits_of(kCaps), kPlain.set};
  static constexpr Specialization kSpecializations[] = {
      kPlain,
      kPlain.with(kLog),
      kPlain.with(kScales),
      kPlain.with(kScales, kMask),
      kPlain.with(kScales, kBias),
      kPlain.with(kScales, kQuery, kKey),
      kGeneral,
  };
  static constexpr Specialization relax(Specialization spec, Detail detail) {
    const bool rare = (spec.set & bits_of(kBias, kQuery)) != 0;
    if (detail == Detail::kCoarse && rare) return kGeneral;
    return (spec.set & bits_of(kMask, kBias, kQuery)) != 0 ? spec : spec.open(kScales);
  }

  Constant scale;
  float empty_divisor = NAN;
  Rows rows;
  SoftCap cap;

  // The logits.
  template <class Io, class Tile = typename Io::Tile>
  FN_KERNEL Tile load(const Io& io) const {
    const auto input = io.request(kInput);
    const auto bias = io.request_shared(kBias);
    const auto mask = io.request_mask(kMask);
    Tile logits = io.read(input);
    if (io.has(kScales)) logits = logits * Tile(scale.as<typename Io::Real>());
    if (io.has(kCaps)) logits = cap.apply<Io>(logits);
    if (io.has(kBias)) logits = logits + io.read(bias);
    if (io.has(kMask)) logits = io.keep_where(logits, mask);
    if (!io.has(kQuery)) return logits;

    // Query minus key, in the row's first column.
    const int64_t lead = rows.address(kQuery, io.position()) - rows.address(kKey, io.position());
    if (!io.has(kTransposedCausal)) return io.keep_columns(logits, lead + 1, true);
    const bool along_queries = rows.column_step[kQuery] != 0;
    return io.keep_columns(logits, along_queries || lead >= 0 ? -lead : rows.width, false);
  }

  template <class Row>
  FN_KERNEL void run(Row& row) const {
    using Real = typename Row::Real;
    using Tile = typename Row::Tile;
    // A Row may be several, and these then hold a value for each.
    const auto maximum = row.reduce(Max{}, [](const Tile& x) { return x; });
    const auto shift = Row::each(maximum, [](Real value) { return shift_for(value); });
    const auto weigh = [shift](const Tile& x) { return Row::exp(x - Tile(shift)); };

    auto sum = maximum;
    if (row.has(kLog)) {
      sum = row.reduce(Sum{}, weigh);
      const Tile log_sum(Row::each(
          sum, [this](Real value) { return std::log(divisor_for(value, empty_divisor)); }));
      // The shift is negated so that this is not the subtraction above; see Measurement.
      row.finish([&](const auto& io, const Tile& x, int) {
        io.write(kResult, ((Tile(0) - Tile(shift)) + x) - log_sum);
      });
    } else {
      sum = row.reduce_and_keep(Sum{}, weigh);
      const Tile factor(
          Row::each(sum, [this](Real value) { return 1 / divisor_for(value, empty_divisor); }));
      row.finish([&](const auto& io, const Tile& x, int) {
        io.write(kResult, Row::kept(weigh, x) * factor);
      });
    }
    if constexpr (std::is_same_v<decltype(sum), Real>) {
      if (row.has(kMaximum) && row.leads()) {
        rows.put_statistic(kMaximum, row.position(), reported_maximum(maximum, sum));
        rows.put_statistic(kLogSumExp, row.position(), log_sum_exp(maximum, sum));
      }
    }
  }
};

// Compiled apart, as the cap would make the general kernels spill registers.
struct CappedSoftmax : Softmax {
  static constexpr Specialization kSpecializations[] = {kGeneral.with(kCaps)};
};

}  // namespace fused_norm
