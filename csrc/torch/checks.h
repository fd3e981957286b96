// Argument checks that all operators share. They work on symbolic shapes too, so a traced call
// fails as the eager one does.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>

#include "core/view.h"

namespace fused_norm {

// A tensor argument, which may be undefined.
struct Argument {
  const char* name;
  const at::Tensor& tensor;
};

class Checks {
 public:
  // Everything must be on the device of `first`.
  Checks(const char* function, Argument first);

  template <class... Parts>
  [[noreturn, gnu::cold]] void fail(const Parts&... parts) const {
    TORCH_CHECK(false, function_, ": ", parts...);
  }

  void present(Argument argument) const;

  // These accept an undefined tensor.
  void dense_on_device(Argument argument) const;
  void floating(Argument argument) const;
  void shape(Argument argument, c10::SymIntArrayRef expected, const char* meaning) const;
  void broadcasts(Argument argument, c10::SymIntArrayRef target, const char* meaning) const;

  void floating(const char* name, at::ScalarType dtype) const;
  void finite(const char* name, double value) const;
  // That a new tensor's size in bytes fits in 63 bits.
  void allocatable(c10::SymIntArrayRef shape, at::ScalarType dtype) const;

  // That `output` may be written, and so does not overlap itself.
  void writable(Argument output) const;
  // That the two share no memory, or with the second do so only element for element.
  void apart(Argument output, Argument other) const;
  void same_or_apart(Argument output, Argument other) const;

 private:
  const char* function_;
  Argument first_;
};

std::string dtype_name(at::ScalarType dtype);

bool same_shape(c10::SymIntArrayRef a, c10::SymIntArrayRef b);

// Of a tensor that has passed `floating` and holds data; empty for an undefined one.
View view_of(const at::Tensor& tensor);
DType dtype_of(at::ScalarType dtype);

}  // namespace fused_norm
