// A step of attention over a static KV cache, at the ATen level. The backend is its only caller.
#pragma once

#include "torch/arguments.h"

namespace fused_norm {

// QK-norm and RoPE of the new tokens' queries and keys; their write to the cache; and attention
// over what `mask` keeps of it. All floating-point tensors have one half-precision dtype.
struct CachedAttentionCall {
  at::Tensor keys;  // the cache, [batch, groups, length, head_size]
  at::Tensor values;
  at::Tensor query;      // [batch, heads, tokens, head_size]
  at::Tensor key;        // [batch, groups, tokens, head_size]
  at::Tensor value;      // likewise
  at::Tensor positions;  // int64 [tokens], in the cache
  at::Tensor mask;       // bool; broadcasts to [batch, 1, tokens, length]
  double scale = 1;
  at::Tensor cos;  // broadcasts to [batch, 1, tokens, turned / 2]; pairs are by halves
  at::Tensor sin;
  at::Tensor query_weight;  // of an RMSNorm of each head
  at::Tensor key_weight;
  std::optional<double> eps;
  double weight_offset = 0;

  static void for_each_argument(auto& call, auto&& visit) {
    visit({"keys", Need::kPresent}, call.keys);
    visit({"values", Need::kPresent}, call.values);
    visit({"query", Need::kPresent}, call.query);
    visit({"key", Need::kPresent}, call.key);
    visit({"value", Need::kPresent}, call.value);
    visit({"positions", Need::kPresent}, call.positions);
    visit({"mask"}, call.mask);
    visit({"scale"}, call.scale);
    visit({"cos"}, call.cos);
    visit({"sin"}, call.sin);
    visit({"query_weight"}, call.query_weight);
    visit({"key_weight"}, call.key_weight);
    visit({"eps"}, call.eps);
    visit({"weight_offset"}, call.weight_offset);
  }

  static const char* name() { return "cached_attention"; }

  // The result is contiguous, [batch, tokens, heads, head_size]. A row that keeps no key gives
  // zeros. The kernel cannot raise: for a position outside the cache it writes nothing and gives
  // NaN.
  at::Tensor run() const;
};

}  // namespace fused_norm
