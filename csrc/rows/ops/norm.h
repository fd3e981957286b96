// Residual add + LayerNorm or RMSNorm: the arithmetic, for CUDA and CPU alike.
//
// An operation is a load, a run of reductions and a store. It is written against two interfaces,
// which docs/architecture.md describes: an Io moves one tile of a row, and a Row reduces over all
// of a row's tiles.
#pragma once

#include "rows/ops/moments.h"
#include "rows/ops/quantize.h"
#include "rows/rows.h"

namespace fused_norm {

struct NormFields {
  enum Slot : int {
    kInput,
    kSkip,
    kResult,
    kSum,
    kWeight,
    kBias,
    kInputBias,
    kInputScale,
    kGate,
    kMean = kFirstStatistic,
    kRstd,
    kScale,  // of the quantised values in kResult; read unless an option has it computed
  };
  enum Option : int {
    kCentered = kMaxOperands,  // LayerNorm, as opposed to RMSNorm
    kStrict,
    kScalesSkip,
    kOffsetsWeight,
    kRoundsBeforeWeight,
    kGateFirst,
    kScalePerRow,
    kScalePerGroup,
    kUnnormalized,  // only the store runs
  };
  // Slots below this are read once per row, so fetching them early pays.
  static constexpr int kStreamedInputs = 2;
  static constexpr int kOutputs = 2;  // from kResult on
  static constexpr bool kReduces = true;
  static constexpr bool kIgnoresMinusInfinity = false;
  static constexpr Features kParameters{bits_of(kWeight, kBias)};

  // The groups that every Row can measure as it stores them.
  static constexpr bool is_group_size(int64_t size) {
    return size == 32 || size == 64 || size == 128;
  }

  Constant eps;
  Constant inverse_width;
  Constant skip_scale;
  Constant weight_offset;
  // Default mode rounds input + input_bias, that times input_scale, and the sum to these.
  DType biased_dtype{};
  DType sum_dtype{};
  DType scaled_dtype{};
  DType rounded_dtype{};  // before the weight
  uint8_t group_size = 0;
  Rows rows;
};

// input_scale, gate and quantisation are compiled apart, so that the plain norms pay nothing for
// them.
template <bool kServing>
struct NormSpecializations;

template <>
struct NormSpecializations<false> : NormFields {
  static constexpr bool kHeavy = false;
  // LayerNorm with weight and bias, and RMSNorm with weight: alone, after a default-mode add and
  // after a strict one. The last specialisation fits anything.
  static constexpr Specialization kRms{~bits_of(kSum, kOffsetsWeight, kRoundsBeforeWeight),
                                       bits_of(kInput, kResult, kWeight)};
  static constexpr Specialization kLayer{~bits_of(kSum),
                                         bits_of(kInput, kResult, kWeight, kBias, kCentered)};
  static constexpr Specialization kSpecializations[] = {
      kRms,
      kRms.with(kSkip),
      kRms.with(kSkip, kStrict),  //
      kLayer,
      kLayer.with(kSkip),
      kLayer.with(kSkip, kStrict),  //
      {bits_of(kInput, kResult, kInputScale, kGate), bits_of(kInput, kResult)},
  };
  static constexpr Specialization relax(Specialization spec, Detail detail) {
    if (detail == Detail::kCoarse) return spec.open(kSkip, kStrict);
    return Features{spec.set}.has(kSkip) ? spec.open(kStrict) : spec;
  }
};

template <>
struct NormSpecializations<true> : NormFields {
  static constexpr bool kHeavy = true;  // see RowProblem::heavy
  // Either norm quantised; gated RMSNorm; adaLN; anything.
  static constexpr Specialization kRms = NormSpecializations<false>::kRms;
  static constexpr Specialization kLayer = NormSpecializations<false>::kLayer;
  static constexpr Specialization kSpecializations[] = {
      kRms.with(kScale).open(kScalePerRow, kScalePerGroup, kSkip, kStrict),
      kLayer.with(kScale).open(kScalePerRow, kScalePerGroup, kSkip, kStrict),
      kRms.with(kGate).open(kGateFirst).without(kSum),
      kLayer.with(kSkip, kInputScale).open(kOffsetsWeight, kRoundsBeforeWeight, kStrict),
      {bits_of(kInput, kResult), bits_of(kInput, kResult)},
  };
  static constexpr Specialization relax(Specialization spec, Detail) { return spec; }
};

template <bool kServing>
struct BasicNorm : NormSpecializations<kServing> {
  using enum NormFields::Slot;
  using enum NormFields::Option;
  using NormFields::rows;

  // The sum.
  template <class Io, class Tile = typename Io::Tile>
  FN_KERNEL Tile load(const Io& io) const {
    using Real = typename Io::Real;
    const Real scale = io.has(kScalesSkip) ? this->skip_scale.template as<Real>() : 1;
    const auto input = io.request(kInput);
    const auto skip = io.request(kSkip);
    const auto input_bias = io.request_ahead(kInputBias);
    const auto input_scale = io.request_ahead(kInputScale);
    // Before the branch, as some Ios take many instructions for these two.
    auto sum = io.stored(input);
    decltype(sum) addend;
    if (io.has(kSkip)) addend = io.stored(skip);
    if (io.has(kStrict)) {
      Tile wide = io.widen(sum);
      if (io.has(kInputBias)) wide = wide + io.read(io.claim(input_bias));
      if (kServing && io.has(kInputScale)) wide = wide * io.read(io.claim(input_scale));
      return io.has(kSkip) ? wide + io.widen(addend) * Tile(scale) : wide;
    }
    if (io.has(kInputBias)) {
      sum = io.add(sum, io.stored(io.claim(input_bias)), this->biased_dtype);
    }
    if (kServing && io.has(kInputScale)) {
      sum = io.multiply(sum, io.read(io.claim(input_scale)), this->scaled_dtype);
    }
    if (io.has(kSkip)) {
      if (io.has(kScalesSkip)) addend = io.multiply(addend, Tile(scale), rows.dtype(kSkip));
      sum = io.add(sum, addend, this->sum_dtype);
    }
    return io.widen(sum);
  }

  // Called once per tile with what `load` gave, when no later pass will load the tile again.
  template <class Io>
  FN_KERNEL void loaded(const Io& io, const typename Io::Tile& sum) const {
    if (io.has(kSum)) io.write(kSum, sum);
  }

  // What is read after `load`, asked for as early as the Io can afford.
  template <class Parameter, class Request>
  struct Affine {
    Parameter weight;
    Parameter bias;
    Request gate;
  };
  template <class Io>
  FN_KERNEL auto request_rest(const Io& io) const {
    Affine<decltype(io.request_parameter(kWeight)), decltype(io.request_ahead(kGate))> affine{
        io.request_parameter(kWeight), io.request_parameter(kBias)};
    if constexpr (kServing) {
      affine.gate = io.request_ahead(kGate);
      if (io.has(kGate)) io.expect(kGate);
    }
    return affine;
  }

  // From what `load` gave to what the row holds.
  template <class Io, class Tile, class Ahead>
  FN_KERNEL Tile prepare(const Io& io, const Tile& sum, const Ahead& affine) const {
    if constexpr (kServing) {
      if (io.has(kGate) && io.has(kGateFirst)) return sum * gate(io, affine);
    }
    return sum;
  }

  template <class Row>
  FN_KERNEL void run(Row& row) const {
    using Real = typename Row::Real;
    using Tile = typename Row::Tile;
    float scale = 1;
    if constexpr (kServing) {
      if (row.has(kScale) && !row.has(kScalePerRow) && !row.has(kScalePerGroup)) {
        scale = row.statistic(kScale);
      }
    }
    const Moments<Real> moments =
        kServing && row.has(kUnnormalized)
            ? Moments<Real>{}
            : Measurement(row, row.has(kCentered), this->inverse_width.template as<Real>(),
                          this->eps.template as<Real>())
                  .take();
    const Real rstd = kServing && row.has(kUnnormalized) ? 1 : moments.inverse_deviation();

    const auto result = [&](const auto& io, const Tile& sum, const auto& affine) {
      return weigh(io, (sum - Tile(moments.mean)) * Tile(rstd), affine);
    };
    if constexpr (kServing) {
      store(row, row.keep(result), scale);
    } else {
      row.finish([&](const auto& io, const Tile& sum, const auto& affine) {
        io.write(kResult, result(io, sum, affine));
      });
    }

    if (row.has(kRstd) && row.leads()) {
      rows.put_statistic(kMean, row.position(), moments.original_mean());
      rows.put_statistic(kRstd, row.position(), moments.original_inverse_deviation());
    }
  }

 private:
  template <class Io, class Ahead>
  static FN_KERNEL auto gate(const Io& io, const Ahead& affine) {
    return Io::silu(io.read(io.claim(affine.gate)));
  }

  // From normalised values to the result's.
  template <class Io, class Tile, class Ahead>
  FN_KERNEL Tile weigh(const Io& io, Tile y, const Ahead& affine) const {
    if (io.has(kRoundsBeforeWeight)) y = io.round(y, this->rounded_dtype);
    if (io.has(kWeight)) {
      y = io.with_parameter(affine.weight, [&](Tile weight) {
        // RMSNorm's specialisations leave the offset open, and a branch would cost them more than
        // the add.
        if (!io.has(kCentered) || io.has(kOffsetsWeight)) {
          weight = weight + Tile(this->weight_offset.template as<typename Io::Real>());
        }
        return y * weight;
      });
    }
    if (io.has(kBias)) y = io.with_parameter(affine.bias, [&](const Tile& b) { return y + b; });
    if constexpr (kServing) {
      if (io.has(kGate) && !io.has(kGateFirst)) y = y * gate(io, affine);
    }
    return y;
  }

  // Writes what `result` gives, quantised if asked. `scale` serves unless one is computed.
  template <class Row, class Result>
  FN_KERNEL void store(Row& row, Result result, float scale) const {
    using Tile = typename Row::Tile;
    const float inverse_max = reciprocal(quantized_max(rows.dtype(kResult)));
    if (row.has(kScalePerRow)) {
      scale = scale_for(static_cast<float>(row.magnitude(result)), inverse_max);
      if (row.leads()) rows.put_statistic(kScale, row.position(), scale);
    }
    const auto group_factor = [&](int64_t group, float magnitude, bool leads) {
      const float group_scale = scale_for(magnitude, inverse_max);
      if (leads) {
        const int64_t offset = group * rows.column_step[kScale];
        *reinterpret_cast<float*>(rows.address(kScale, row.position(), offset)) = group_scale;
      }
      return reciprocal(group_scale);
    };
    const float factor = reciprocal(scale);
    row.finish([&](const auto& io, const Tile& values, const auto& affine) {
      Tile y = result(io, values, affine);
      if (!io.has(kScale)) return io.write(kResult, y);
      if (io.has(kScalePerGroup)) {
        y = y * row.per_group(io, y, result, this->group_size, group_factor);
      } else {
        y = y * Tile(factor);
      }
      io.write_quantized(kResult, y);
    });
  }
};

using Norm = BasicNorm<false>;
using ServingNorm = BasicNorm<true>;

}  // namespace fused_norm
