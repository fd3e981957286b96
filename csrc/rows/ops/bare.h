// The parts of a row operation that one without affine parameters leaves out.
#pragma once

#include "rows/rows.h"

namespace fused_norm {

struct BareRowOperation {
  static constexpr bool kHeavy = false;
  static constexpr bool kReduces = true;
  static constexpr bool kIgnoresMinusInfinity = true;  // in every reduction
  static constexpr Features kParameters{};

  static constexpr Specialization relax(Specialization spec, Detail) { return spec; }

  template <class Io>
  FN_KERNEL void loaded(const Io&, const typename Io::Tile&) const {}
  template <class Io, class Tile>
  FN_KERNEL Tile prepare(const Io&, const Tile& tile, int) const {
    return tile;
  }
  template <class Io>
  FN_KERNEL int request_rest(const Io&) const {
    return 0;
  }
};

}  // namespace fused_norm
