#include "torch/attention_heads.h"

#include "torch/norm.h"

namespace fused_norm {
namespace {

Rotary rotary_of(const NormLinearCall& call, size_t index) {
  return {item_of(call.cos, index), item_of(call.sin, index), call.interleaved};
}

}  // namespace

void check_heads(const NormLinearCall& call, size_t index, c10::SymIntArrayRef shape,
                 const Checks& checks) {
  const Rotary rotary = rotary_of(call, index);
  const at::Tensor weight = item_of(call.head_norm_weights, index);
  if (!rotary.cos.defined() && !rotary.sin.defined() && !weight.defined()) return;
  if (call.activation || call.gated)
    checks.fail("rotary and head_norm_weight must be None beside an activation or gated");
  if (!call.head_size) checks.fail("head_size is None; rotary and head_norm_weight need it");
  if (*call.head_size < 1 || !same_shape(shape.back() % *call.head_size, {0})) {
    checks.fail("head_size is ", *call.head_size,
                "; it must be positive and divide the weight's first size, ", shape.back());
  }
  checks.floating({"head_norm_weight", weight});
  checks.shape({"head_norm_weight", weight}, c10::SymInt(*call.head_size), "a head's size");
  rotary.check(checks, shape.slice(0, shape.size() - 1), *call.head_size);
}

void finish_heads(const NormLinearCall& call, size_t index, const at::Tensor& result) {
  const Rotary rotary = rotary_of(call, index);
  const at::Tensor weight = item_of(call.head_norm_weights, index);
  if (!rotary.cos.defined() && !weight.defined()) return;
  const at::Tensor heads =
      result.unflatten(-1, {result.size(-1) / *call.head_size, *call.head_size});
  if (weight.defined()) {
    NormCall{.input = heads,
             .weight = weight,
             .eps = call.eps,
             .normalized_shape = NormCall::Shape{*call.head_size},
             .centered = false,
             .weight_offset = call.weight_offset,
             .out = heads}
        .run();
  }
  if (!rotary.cos.defined()) return;
  Rotary{rotary.cos.unsqueeze(-2), rotary.sin.unsqueeze(-2), rotary.interleaved}.turn(heads);
}

}  // namespace fused_norm
