#include "torch/cached_attention.h"

#include <ATen/ops/scaled_dot_product_attention.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#ifdef FN_WITH_CUDA
#include "attention/cuda/launch.h"
#include "torch/cuda_stream.h"
#endif

#include "attention/attention.h"
#include "torch/execute.h"
#include "torch/gemm.h"
#include "torch/linear_decode.h"
#include "torch/norm.h"
#include "torch/rotary.h"

namespace fused_norm {
namespace {

void check_attention(const CachedAttentionCall& call, const Checks& checks) {
  const at::ScalarType dtype = call.query.scalar_type();
  if (dtype != at::kHalf && dtype != at::kBFloat16)
    checks.fail("query has dtype ", dtype_name(dtype), "; it must be float16 or bfloat16");
  for_each_of<at::Tensor>(call, [&](const Parameter& parameter, const at::Tensor& tensor) {
    checks.dense_on_device({parameter.name, tensor});
    const at::ScalarType wanted =
        &tensor == &call.mask ? at::kBool : (&tensor == &call.positions ? at::kLong : dtype);
    if (tensor.defined() && tensor.scalar_type() != wanted) {
      checks.fail(parameter.name, " has dtype ", dtype_name(tensor.scalar_type()), "; it must be ",
                  dtype_name(wanted));
    }
  });
  const c10::SymIntArrayRef sizes = call.query.sym_sizes();
  const c10::SymIntArrayRef cache = call.keys.sym_sizes();
  if (sizes.size() != 4 || cache.size() != 4 || cache[1] == 0 ||
      !same_shape(sizes[1] % cache[1], {0})) {
    checks.fail("query has shape ", sizes, " and keys ", cache,
                "; both must have four dimensions, and each group the same number of heads");
  }
  checks.shape({"keys", call.keys}, {sizes[0], cache[1], cache[2], sizes[3]}, "a cache for query");
  checks.shape({"values", call.values}, cache, "the shape of keys");
  for (const Argument& given : {Argument{"key", call.key}, Argument{"value", call.value}})
    checks.shape(given, {sizes[0], cache[1], sizes[2], sizes[3]},
                 "query's, with the heads of keys");
  checks.shape({"positions", call.positions}, sizes[2], "one for each token");
  checks.broadcasts({"mask", call.mask}, {sizes[0], 1, sizes[2], cache[2]},
                    "one row for each token");
  Rotary{call.cos, call.sin}.check(checks, {sizes[0], 1, sizes[2]}, sizes[3]);
  checks.shape({"query_weight", call.query_weight}, sizes[3], "a head's size");
  checks.shape({"key_weight", call.key_weight}, sizes[3], "a head's size");
  checks.finite("scale", call.scale);
  checks.finite("eps", call.eps.value_or(0));
  checks.finite("weight_offset", call.weight_offset);
}

void check_cache_is_writable(const CachedAttentionCall& call, const Checks& checks) {
  for (const Argument& cache : {Argument{"keys", call.keys}, Argument{"values", call.values}}) {
    checks.writable(cache);
    for_each_of<at::Tensor>(call, [&](const Parameter& parameter, const at::Tensor& tensor) {
      if (&tensor != &cache.tensor) checks.apart(cache, {parameter.name, tensor});
    });
  }
}

at::Tensor attend_with_aten(const CachedAttentionCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto turned = [&](const at::Tensor& heads, const at::Tensor& weight) {
    at::Tensor wide = heads.to(at::kFloat);
    if (weight.defined()) {
      wide = NormCall{.input = wide,
                      .weight = weight,
                      .eps = call.eps,
                      .normalized_shape = NormCall::Shape{heads.size(-1)},
                      .centered = false,
                      .weight_offset = call.weight_offset}
                 .run()[0];
    }
    if (call.cos.defined()) Rotary{call.cos, call.sin}.turn(wide);
    return wide.to(heads.scalar_type());
  };
  const at::Tensor query = turned(call.query, call.query_weight);
  const c10::List<std::optional<at::Tensor>> slots{std::nullopt, std::nullopt, call.positions};
  call.keys.index_put_(slots, turned(call.key, call.key_weight));
  call.values.index_put_(slots, call.value);
  const auto attend = [&](const std::optional<at::Tensor>& mask) {
    return at::scaled_dot_product_attention(query, call.keys, call.values, mask, 0, false,
                                            call.scale, /*enable_gqa=*/true);
  };
  if (!call.mask.defined()) return attend({});
  const at::Tensor mask = call.mask.expand({query.size(0), 1, query.size(2), call.keys.size(2)});
  return attend(mask).where(mask.any(-1, /*keepdim=*/true), 0);
}

bool suits_attention_kernel(const CachedAttentionCall& call) {
  constexpr int64_t kMostHeads = 1 << 12;  // these two keep the grid and all offsets within bounds
  constexpr int64_t kMostKeys = 1 << 26;
  const int64_t size = call.query.size(3);
  const int64_t pairs = call.cos.defined() ? call.cos.size(-1) : 0;
  return pairs % (head_width(size) / kWarpSize) == 0 && call.query.size(2) <= kMaxNewTokens &&
         size <= kMaxHeadSize && size % (kVectorBytes / 2) == 0 &&
         call.query.size(1) <= kMostHeads && call.keys.size(0) <= kMostKeys &&
         call.keys.size(2) <= kMostKeys && call.keys.size(2) > 0 && is_addressable(call.keys, -1) &&
         is_addressable(call.values, -1) && runs_decode_kernels(call.query.device());
}

void attend_in_kernel(const CachedAttentionCall& call, const at::Tensor& result) {
#ifdef FN_WITH_CUDA
  c10::SmallVector<at::Tensor, 4> copies;
  // Missing dimensions, and those of size 1, broadcast.
  const auto array_of = [&](const at::Tensor& given) {
    HeadArray array;
    if (!given.defined()) return array;
    const bool fits = given.is_floating_point() ? is_addressable(given, -1)
                                                : given.size(-1) == 1 || given.stride(-1) == 1;
    const at::Tensor& tensor =
        fits ? given : copies.emplace_back(given.clone(at::MemoryFormat::Contiguous));
    array.data = static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr()));
    for (int64_t dim = -tensor.dim(); dim < -1; ++dim)
      array.steps[dim + 4] = tensor.size(dim) == 1 ? 0 : tensor.stride(dim) * tensor.element_size();
    return array;
  };
  const auto size = [](const at::Tensor& tensor, int64_t dim) {
    return static_cast<int>(tensor.size(dim));
  };
  writable_view_of(call.keys);
  writable_view_of(call.values);
  const at::Tensor& mask = call.mask;
  const Attention attention{
      .dtype = dtype_of(call.query.scalar_type()),
      .batch = size(call.keys, 0),
      .groups = size(call.keys, 1),
      .group_size = size(call.query, 1) / size(call.keys, 1),
      .tokens = size(call.query, 2),
      .length = size(call.keys, 2),
      .head_size = size(call.keys, 3),
      .scale = static_cast<float>(call.scale),
      .keys = array_of(call.keys),
      .values = array_of(call.values),
      .query = array_of(call.query),
      .key = array_of(call.key),
      .value = array_of(call.value),
      .result = array_of(result.transpose(1, 2)),
      .positions = reinterpret_cast<const int64_t*>(array_of(call.positions).data),
      .mask = array_of(mask.defined()
                           ? mask.expand({result.size(0), 1, result.size(1), call.keys.size(2)})
                           : mask),
      .query_weight = array_of(call.query_weight).data,
      .key_weight = array_of(call.key_weight).data,
      .eps = epsilon(call.eps, call.query.scalar_type()).narrow,
      .weight_offset = static_cast<float>(call.weight_offset),
      .cos = array_of(call.cos),
      .sin = array_of(call.sin),
      .pairs = call.cos.defined() ? size(call.cos, -1) : 0};
  with_fitting_clusters([&] {
    cuda::launch_attention(attention, CurrentStream(result.device()), plan_control().gemm_request);
  });
#endif
}

}  // namespace

at::Tensor CachedAttentionCall::run() const {
  const Checks checks(name(), {"query", query});
  check_attention(*this, checks);
  const c10::SymIntArrayRef sizes = query.sym_sizes();
  at::Tensor result =
      new_output({sizes[0], sizes[2], sizes[1], sizes[3]}, query.scalar_type(), query);
  if (query.is_meta() || query.numel() == 0) return result;
  check_cache_is_writable(*this, checks);
  if (suits_attention_kernel(*this)) {
    attend_in_kernel(*this, result);
  } else {
    result.copy_(attend_with_aten(*this).transpose(1, 2));
  }
  return result;
}

}  // namespace fused_norm
