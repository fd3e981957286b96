// softmax and log_softmax at the ATen level.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "torch/arguments.h"
#include "torch/checks.h"
#include "torch/outputs.h"

namespace fused_norm {

// What turns an input, or a GEMM's result, into logits, and those into the result.
struct SoftmaxOptions {
  double scale = 1;
  at::Tensor bias;
  at::Tensor mask;
  bool is_causal = false;
  bool log = false;
  // Whether a row that masks have emptied is NaN, as it is in a graph that spells them out.
  bool empty_is_nan = false;
  std::optional<double> softcap;  // of scale * input

  bool masks() const { return bias.defined() || mask.defined() || is_causal; }
  float empty_divisor() const { return masks() && !empty_is_nan ? 1 : NAN; }

  static void for_each_option(auto& call, auto&& visit) {
    visit({"scale"}, call.scale);
    visit({"bias"}, call.bias);
    visit({"mask"}, call.mask);
    visit({"is_causal"}, call.is_causal);
    visit({"log"}, call.log);
  }

  void check(const Checks& checks, c10::SymIntArrayRef shape, const char* meaning) const;
};

void check_softcap(std::optional<double> softcap, const Checks& checks);

struct SoftmaxOutputs {
  at::Tensor result;
  at::Tensor maximum;  // these two may be undefined
  at::Tensor log_sum_exp;
};

// Unchecked. `input` is not empty, and its rows are those from `first_query` on of a causal mask.
void run_softmax(const at::Tensor& input, int64_t dim, const SoftmaxOptions& options,
                 const SoftmaxOutputs& outputs, int64_t first_query = 0);

struct SoftmaxCall : SoftmaxOptions {
  at::Tensor input;
  int64_t dim = -1;
  std::optional<at::ScalarType> dtype;

  static void for_each_argument(auto& call, auto&& visit) {
    visit({"input", Need::kPresent}, call.input);
    visit({"dim", Need::kGiven}, call.dim);
    for_each_option(call, visit);
    visit({"dtype"}, call.dtype);
    visit({"empty_is_nan"}, call.empty_is_nan);
    visit({"softcap"}, call.softcap);
  }

  const char* name() const { return log ? "log_softmax" : "softmax"; }
  Tensors run() const;
};

}  // namespace fused_norm
