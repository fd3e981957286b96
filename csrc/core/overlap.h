// Whether strided views share bytes. Exact, so that interleaved slices of one buffer, such as the
// queries and keys of a packed projection, count as apart.
//
// The general question is NP-hard. A search that outruns its budget, which takes hand-made
// strides, answers "overlaps". Views must not be empty.
#pragma once

#include "core/view.h"

namespace fused_norm {

bool overlaps_itself(const View& view);

bool overlap(const View& a, const View& b);

// Whether each index addresses the same bytes in both views.
bool same_elements(const View& a, const View& b);

}  // namespace fused_norm
