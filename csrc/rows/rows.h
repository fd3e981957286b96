// Where the rows of every operand lie in memory. Kernels know this and no tensor class.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/dtype.h"

namespace fused_norm {

// An operation numbers its operands 0 to kMaxOperands - 1. The last kStatistics numbers hold
// float32 values of a row as a whole; the others hold one element per column.
inline constexpr int kMaxOperands = 12;
inline constexpr int kStatistics = 3;
inline constexpr int kFirstStatistic = kMaxOperands - kStatistics;

// What one launch addresses, with one 32-bit multiply-add per dimension. The host loops over
// whatever exceeds these.
inline constexpr int kMaxRank = 3;
inline constexpr int64_t kMaxRowsPerLaunch = int64_t{1} << 30;
inline constexpr int64_t kMaxStep = UINT32_MAX;

// A bit for each operand that is present and, from kMaxOperands on, for each option that is set.
struct Features {
  uint32_t bits = 0;

  FN_HOST_DEVICE constexpr bool has(int feature) const { return (bits >> feature & 1) != 0; }
  constexpr void set(int feature, bool on = true) { bits |= static_cast<uint32_t>(on) << feature; }
};

// Set when an operation's `kParameters` are float32 beside rows of half precision.
inline constexpr int kWideParameters = 31;

template <class... Feature>
constexpr uint32_t bits_of(Feature... feature) {
  return ((1U << feature) | ... | 0U);
}

// A common use of an operation: the features in `known` have the values in `set`. A kernel
// compiled for a specialisation has no branches on them.
struct Specialization {
  uint32_t known = 0;
  uint32_t set = 0;

  template <class... Feature>
  constexpr Specialization with(Feature... feature) const {
    return {known, set | bits_of(feature...)};
  }
  template <class... Feature>
  constexpr Specialization without(Feature... feature) const {
    return {known | bits_of(feature...), set & ~bits_of(feature...)};
  }
  // Leaves these to run time.
  template <class... Feature>
  constexpr Specialization open(Feature... feature) const {
    return {known & ~bits_of(feature...), set & ~bits_of(feature...)};
  }
  constexpr bool operator==(const Specialization&) const = default;
  constexpr bool matches(Features features) const { return (features.bits & known) == set; }
  FN_HOST_DEVICE constexpr Features fold(Features features) const {
    return {(features.bits & ~known) | set};
  }
};

// How closely the compiled specialisations fit a call. A branch on an option costs a launch of a
// microsecond several percent and a long one next to nothing, while each specialisation costs every
// build a second.
enum class Detail : uint8_t { kNone, kCoarse, kFine, kExact };

// An operation lists its specialisations in `kSpecializations`, and last the one that fits
// anything. Its `relax(spec, detail)` gives the one that stands for `spec` at less than exact
// detail.
template <class Op>
inline constexpr int kGeneralIndex = sizeof(Op::kSpecializations) / sizeof(Specialization) - 1;

// An operation with no other gets only CUDA's mixed kernels, and none for rows across memory.
template <class Op>
inline constexpr bool kMinor = kGeneralIndex<Op> == 0;

template <class Op>
constexpr Specialization compiled_specialization(int index, Detail detail) {
  if (detail == Detail::kNone || index == kGeneralIndex<Op>)
    return Op::kSpecializations[kGeneralIndex<Op>];
  return detail == Detail::kExact ? Op::kSpecializations[index]
                                  : Op::relax(Op::kSpecializations[index], detail);
}

template <class Op>
constexpr bool is_specialized(Features features, Detail detail) {
  for (int index = 0; index < kGeneralIndex<Op>; ++index) {
    const Specialization spec = compiled_specialization<Op>(index, detail);
    if (spec != Op::kSpecializations[kGeneralIndex<Op>] && spec.matches(features)) return true;
  }
  return false;
}

// A leading dimension, which divides by its size with a multiplication.
struct Extent {
  uint32_t size = 1;
  uint32_t multiplier = 1U << 31;
  uint32_t shift = 0;

  static constexpr Extent of(uint64_t size) {
    const auto shift = static_cast<uint32_t>(std::bit_width(size - 1));
    const uint64_t multiplier = ceil_div(uint64_t{1} << (31 + shift), size);
    return {static_cast<uint32_t>(size), static_cast<uint32_t>(multiplier), shift};
  }

  // Exact for numerators below 2^31.
  FN_HOST_DEVICE uint32_t divide(uint32_t numerator) const {
    return static_cast<uint32_t>(uint64_t{numerator << 1} * multiplier >> 32) >> shift;
  }
};

// A row's index in each leading dimension, innermost first.
struct Position {
  uint32_t at[kMaxRank];
};

// Steps are in bytes, and zero where an operand is broadcast. What every launch reads comes
// first: each further cache line of kernel parameters is a miss that a small launch waits for.
struct Rows {
  struct Operand {
    std::byte* data = nullptr;
    uint32_t step[kMaxRank] = {};
    DType dtype{};
  };

  int64_t width = 0;
  uint32_t count = 0;
  Features features;
  Extent extent[kMaxRank - 1];
  Operand operand[kMaxOperands];
  int64_t column_step[kMaxOperands] = {};
  uint32_t end[kMaxOperands] = {};  // the low bits of the address after the operand's last byte

  FN_HOST_DEVICE DType dtype(int slot) const { return operand[slot].dtype; }

  FN_HOST_DEVICE Position locate(uint32_t row) const {
    Position position{};
    for (int d = 0; d < kMaxRank - 1; ++d) {
      const uint32_t outer = extent[d].divide(row);
      position.at[d] = row - outer * extent[d].size;
      row = outer;
    }
    position.at[kMaxRank - 1] = row;
    return position;
  }

  FN_HOST_DEVICE std::byte* address(int slot, const Position& row, int64_t offset = 0) const {
    std::byte* result = operand[slot].data + offset;
    for (int d = 0; d < kMaxRank; ++d) {
#ifdef __CUDA_ARCH__
      // Left to itself, the compiler takes this sum apart and repeats pieces of it at every use.
      asm("mad.wide.u32 %0, %1, %2, %0;"
          : "+l"(result)
          : "r"(row.at[d]), "r"(operand[slot].step[d]));
#else
      result += uint64_t{row.at[d]} * operand[slot].step[d];
#endif
    }
    return result;
  }

  // For an input that has been copied to an output.
  void read_from(int input, int output) {
    operand[input] = operand[output];
    column_step[input] = column_step[output];
    end[input] = end[output];
  }

  FN_HOST_DEVICE void put_statistic(int slot, const Position& row, float value) const {
    if (features.has(slot)) *reinterpret_cast<float*>(address(slot, row)) = value;
  }
};

}  // namespace fused_norm
