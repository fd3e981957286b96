// Residual add + LayerNorm or RMSNorm: the arithmetic, for CUDA and CPU alike.
//
// An operation is a load, a run of reductions and a store. It is written against two interfaces,
// which docs/architecture.md describes: an Io moves one tile of a row, and a Row reduces over all
// of a row's tiles.
#pragma once

#include "core/moments.h"
#include "core/rows.h"

namespace fused_norm {

struct Norm {
  enum Slot : int {
    kInput,
    kSkip,
    kResult,
    kSum,
    kWeight,
    kBias,
    kInputBias,
    kMean = kFirstStatistic,
    kRstd,
  };
  enum Option : int {
    kCentered = kMaxOperands,  // LayerNorm, as opposed to RMSNorm
    kStrict,
    kScalesSkip,
    kOffsetsWeight,
    kRoundsBeforeWeight,
  };
  // Slots below this are read once per row, so fetching them early pays.
  static constexpr int kStreamedInputs = 2;
  static constexpr int kOutputs = 2;  // from kResult on

  // LayerNorm with weight and bias, and RMSNorm with weight: alone, after a default-mode add and
  // after a strict one. The last form fits anything.
  static constexpr Form kRms{~bits_of(kSum, kOffsetsWeight, kRoundsBeforeWeight),
                             bits_of(kInput, kResult, kWeight)};
  static constexpr Form kLayer{~bits_of(kSum), bits_of(kInput, kResult, kWeight, kBias, kCentered)};
  static constexpr Form kForms[] = {
      kRms,
      kRms.with(kSkip),
      kRms.with(kSkip, kStrict),  //
      kLayer,
      kLayer.with(kSkip),
      kLayer.with(kSkip, kStrict),  //
      {bits_of(kInput, kResult), bits_of(kInput, kResult)},
  };

  Constant eps;
  Constant inverse_width;
  Constant skip_scale;
  Constant weight_offset;
  // Default mode rounds input + input_bias and the sum to these.
  DType biased_dtype{};
  DType sum_dtype{};
  Rows rows;

  // The values to normalise.
  template <class Io, class Tile = typename Io::Tile>
  FN_KERNEL Tile load(const Io& io) const {
    const typename Io::Real scale = io.has(kScalesSkip) ? skip_scale.as<typename Io::Real>() : 1;
    const auto input = io.request(kInput);
    const auto skip = io.request(kSkip);
    if (io.has(kStrict)) {
      Tile sum = io.read(input);
      if (io.has(kInputBias)) sum = sum + io.read(io.request_shared(kInputBias));
      return io.has(kSkip) ? sum + io.read(skip) * Tile(scale) : sum;
    }
    auto sum = io.stored(input);
    if (io.has(kInputBias)) {
      sum = io.add(sum, io.stored(io.request_shared(kInputBias)), biased_dtype);
    }
    if (io.has(kSkip)) {
      auto addend = io.stored(skip);
      if (io.has(kScalesSkip)) addend = io.multiply(addend, scale, rows.dtype(kSkip));
      sum = io.add(sum, addend, sum_dtype);
    }
    return io.widen(sum);
  }

  // Called once per tile with what `load` gave, when no later pass will load the tile again.
  template <class Io>
  FN_KERNEL void loaded(const Io& io, const typename Io::Tile& sum) const {
    if (io.has(kSum)) io.write(kSum, sum);
  }

  // What the store will read, asked for as early as the Io can afford.
  template <class Request>
  struct Affine {
    Request weight;
    Request bias;
  };
  template <class Io>
  FN_KERNEL auto request_for_store(const Io& io) const {
    return Affine<decltype(io.request_ahead(kWeight))>{io.request_ahead(kWeight),
                                                       io.request_ahead(kBias)};
  }

  template <class Row>
  FN_KERNEL void run(Row& row) const {
    using Real = typename Row::Real;
    using Tile = typename Row::Tile;
    const Moments<Real> moments =
        Measurement(row, row.has(kCentered), inverse_width.as<Real>(), eps.as<Real>()).take();
    const Real rstd = moments.inverse_deviation();

    row.finish([&](const auto& io, const Tile& sum, const auto& affine) {
      Tile y = (sum - Tile(moments.mean)) * Tile(rstd);
      if (io.has(kRoundsBeforeWeight)) y = io.round(y, rows.dtype(kResult));
      if (io.has(kWeight)) {
        Tile weight = io.read(io.claim(affine.weight));
        // RMSNorm's forms leave the offset open, and a branch would cost them more than the add.
        if (!io.has(kCentered) || io.has(kOffsetsWeight)) {
          weight = weight + Tile(weight_offset.as<Real>());
        }
        y = y * weight;
      }
      if (io.has(kBias)) y = y + io.read(io.claim(affine.bias));
      io.write(kResult, y);
    });

    if (row.has(kRstd) && row.leads()) {
      rows.put_statistic(kMean, row.position(), moments.original_mean());
      rows.put_statistic(kRstd, row.position(), moments.original_inverse_deviation());
    }
  }
};

}  // namespace fused_norm
