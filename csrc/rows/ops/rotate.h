// Rotary position embedding (RoPE) as a row operation; see norm.h for what that is.
#pragma once

#include "rows/ops/bare.h"

namespace fused_norm {

// Each column is a pair of a head's values, which turns through the column's angle.
struct Rotate : BareRowOperation {
  enum Slot : int { kFirst, kSecond, kResult, kSecondResult, kCos, kSin };
  static constexpr int kStreamedInputs = 2;
  static constexpr int kOutputs = 2;
  static constexpr bool kReduces = false;
  static constexpr bool kIgnoresMinusInfinity = false;
  static constexpr Specialization kSpecializations[] = {
      {~0U, bits_of(kFirst, kSecond, kResult, kSecondResult, kCos, kSin)}};

  Rows rows;

  template <class Io, class Tile = typename Io::Tile>
  FN_KERNEL Tile load(const Io& io) const {
    return io.read(io.request(kFirst));
  }

  template <class Row>
  FN_KERNEL void run(Row& row) const {
    using Tile = typename Row::Tile;
    row.finish([](const auto& io, const Tile& x, int) {
      const Tile y = io.read(io.request(kSecond));
      const Tile cos = io.read(io.request_shared(kCos));
      const Tile sin = io.read(io.request_shared(kSin));
      io.write(kResult, x * cos - y * sin);
      io.write(kSecondResult, y * cos + x * sin);
    });
  }
};

}  // namespace fused_norm
