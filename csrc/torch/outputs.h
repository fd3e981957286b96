// New tensors for results, and operands that are about to be written.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "core/view.h"

namespace fused_norm {

using Tensors = c10::SmallVector<at::Tensor, 8>;

// Contiguous, uninitialised, and on the device of `like`.
at::Tensor new_output(c10::SymIntArrayRef shape, at::ScalarType dtype, const at::Tensor& like);

// As view_of, but a lazily cloned tensor first gets memory of its own. Views of inputs are to be
// taken after this, since it can move the data.
View writable_view_of(const at::Tensor& tensor);

}  // namespace fused_norm
