#include "torch/attention_heads.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>

#ifdef FN_WITH_CUDA
#include "gemm/sm90/launch.h"
#include "torch/cuda_stream.h"
#endif

#include "rows/plan/layout.h"
#include "torch/gemm.h"

namespace fused_norm {
namespace {

// What is done to the heads of one tensor.
struct HeadSteps {
  Rotary rotary;
  at::Tensor weight;
  bool normalizes = false;

  int64_t pairs() const { return rotary.cos.defined() ? rotary.cos.size(-1) : 0; }
  bool empty() const { return !normalizes && pairs() == 0; }

  // `like` has the heads' device and dtype.
  bool fit_lanes(const at::Tensor& like, int64_t size) const {
    const auto is_double = [](const at::Tensor& t) { return t.defined() && t.element_size() == 8; };
    return like.is_cuda() && like.element_size() == 2 && AttentionHeads::fit_lanes(size, pairs()) &&
           !is_double(rotary.cos) && !is_double(rotary.sin) && !is_double(weight);
  }
};

HeadSteps steps_of(const NormLinearCall& call, size_t index) {
  const at::Tensor weight = item_of(call.head_norm_weights, index);
  return {{item_of(call.cos, index), item_of(call.sin, index), call.interleaved},
          weight,
          weight.defined()};
}

AttentionHeads options(int64_t size, bool interleaved, const std::optional<double>& eps,
                       double weight_offset) {
  return {.size = static_cast<int>(size),
          .interleaved = interleaved,
          .eps = epsilon(eps, at::kFloat).narrow,
          .inverse_size = 1 / static_cast<float>(size),
          .weight_offset = weight_offset == 0 ? -0.0F : static_cast<float>(weight_offset)};
}

AttentionHeads options(const NormLinearCall& call) {
  return options(call.head_size.value_or(0), call.interleaved, call.eps, call.weight_offset);
}

bool is_whole_vectors(const View& view) {
  auto bits = reinterpret_cast<uintptr_t>(view.data);
  for (size_t back = 1; back < view.sizes.size(); ++back) bits |= view.step_from_back(back);
  return view.strides.back() == 1 && bits % kVectorBytes == 0;
}

// A table or a weight, or a copy of it that the kernels can read beside heads of `dtype`.
View readable(const at::Tensor& tensor, at::ScalarType dtype, Tensors& copies) {
  if (!tensor.defined() || tensor.numel() == 0) return {};
  const bool known = tensor.scalar_type() == dtype || tensor.scalar_type() == at::kFloat;
  if (known && is_whole_vectors(view_of(tensor))) return view_of(tensor);
  return view_of(copies.emplace_back(
      at::empty(tensor.sizes(), tensor.options().dtype(at::kFloat)).copy_(tensor)));
}

// Whether one launch can address the rows of `like`. `operands` may have the input and the result.
bool describe(const HeadSteps& steps, const at::Tensor& like, Operands operands,
              AttentionHeads::Layer& layer, Tensors& copies) {
  operands[AttentionHeads::kWeight] = readable(steps.weight, like.scalar_type(), copies);
  operands[AttentionHeads::kCos] = readable(steps.rotary.cos, like.scalar_type(), copies);
  operands[AttentionHeads::kSin] = readable(steps.rotary.sin, like.scalar_type(), copies);
  const RowBatches batches(view_of(like).sizes, operands);
  if (batches.size() > 1) return false;
  layer = {.pairs = static_cast<int>(steps.pairs())};
  batches.describe(0, layer.rows);
  layer.rows.features.set(AttentionHeads::kNormalizes, steps.normalizes);
  return true;
}

bool describe_pass(const HeadSteps& steps, const at::Tensor& input, const at::Tensor& result,
                   AttentionHeads::Layer& layer, Tensors& copies) {
  if (!steps.fit_lanes(input, input.size(-1)) || !is_addressable(input, -1) ||
      !is_addressable(result, -1)) {
    return false;
  }
  Operands operands;
  operands[AttentionHeads::kResult] = writable_view_of(result);
  operands[AttentionHeads::kInput] = view_of(input);
  return describe(steps, input, operands, layer, copies);
}

void launch_pass(const AttentionHeads& heads, int layers, c10::Device device) {
#ifdef FN_WITH_CUDA
  cuda::launch_attention_heads(heads, layers, CurrentStream(device));
#endif
}

void run_row_kernels(const NormLinearCall& call, const HeadSteps& steps, const at::Tensor& heads) {
  if (steps.normalizes) {
    NormCall{.input = heads,
             .weight = steps.weight,
             .eps = call.eps,
             .normalized_shape = NormCall::Shape{heads.size(-1)},
             .centered = false,
             .weight_offset = call.weight_offset,
             .out = heads}
        .run();
  }
  if (steps.pairs() > 0) steps.rotary.turn(heads);
}

// Whether all columns turn, by halves and with the first result's tables, and nothing needs a copy.
bool has_whole_heads(const NormLinearCall& call) {
  const auto is_plain = [&](const at::Tensor& t) {
    return t.dtype() == call.input.dtype() && is_whole_vectors(view_of(t));
  };
  const auto is_same = [&](const at::Tensor& t, const at::Tensor& first) {
    return first.defined() && is_plain(t) && t.const_data_ptr() == first.const_data_ptr() &&
           t.dtype() == first.dtype() && t.sizes() == first.sizes() &&
           t.strides() == first.strides();
  };
  const Rotary shared = steps_of(call, 0).rotary;
  for (size_t i = 0; i < call.weights.size(); ++i) {
    const HeadSteps steps = steps_of(call, i);
    if (steps.normalizes && !is_plain(steps.weight)) return false;
    if (steps.pairs() == 0) continue;
    if (call.interleaved || 2 * steps.pairs() != call.head_size ||
        !is_same(steps.rotary.cos, shared.cos) || !is_same(steps.rotary.sin, shared.sin)) {
      return false;
    }
  }
  return call.head_size >= kBox;
}

}  // namespace

void check_heads(const NormLinearCall& call, size_t index, c10::SymIntArrayRef shape,
                 const Checks& checks) {
  const auto [rotary, weight, normalizes] = steps_of(call, index);
  if (!rotary.cos.defined() && !rotary.sin.defined() && !normalizes) return;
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

int head_size_for_epilogue(const NormLinearCall& call) {
  const int64_t size = call.head_size.value_or(0);
  bool any = false;
  for (size_t i = 0; i < call.weights.size(); ++i) {
    const HeadSteps steps = steps_of(call, i);
    // No head may straddle two tiles.
    if (!steps.fit_lanes(call.input, size) || call.weights[i].size(0) % size != 0) return 0;
    any |= !steps.empty();
  }
  return any && call.weights.size() <= Linear::kMaxLayers && has_whole_heads(call)
             ? static_cast<int>(size)
             : 0;
}

AttentionHeads describe_for_epilogue(const NormLinearCall& call, Tensors& copies) {
  AttentionHeads heads = options(call);
  for (size_t i = 0; i < call.weights.size(); ++i) {
    HeadSteps steps = steps_of(call, i);
    if (steps.empty() || describe(steps, call.input, {}, heads.layer[i], copies)) continue;
    // The tables broadcast in too many places.
    at::DimVector shape(call.input.sizes());
    shape.back() = steps.pairs();
    for (at::Tensor* table : {&steps.rotary.cos, &steps.rotary.sin})
      *table = copies.emplace_back(table->expand(shape).contiguous());
    TORCH_INTERNAL_ASSERT(describe(steps, call.input, {}, heads.layer[i], copies));
  }
  return heads;
}

void finish_heads(const NormLinearCall& call, std::span<const at::Tensor> results) {
  if (!call.head_size) return;
  AttentionHeads pass = options(call);
  int layers = 0;
  Tensors copies;
  for (size_t i = 0; i < results.size(); ++i) {
    HeadSteps steps = steps_of(call, i);
    if (steps.empty() || results[i].numel() == 0) continue;
    const at::Tensor heads = results[i].unflatten(-1, {-1, *call.head_size});
    for (at::Tensor* table : {&steps.rotary.cos, &steps.rotary.sin}) {
      if (table->defined()) *table = table->unsqueeze(-2);
    }
    if (layers < Linear::kMaxLayers &&
        describe_pass(steps, heads, heads, pass.layer[layers], copies)) {
      ++layers;
    } else {
      run_row_kernels(call, steps, heads);
    }
  }
  if (layers > 0) launch_pass(pass, layers, call.input.device());
}

bool try_norm_of_heads(const NormCall& call, const at::Tensor& result) {
  const HeadSteps steps{call.rotary, call.weight, true};
  const int64_t size = call.input.size(-1);
  bool plain = !call.centered && !call.return_sum && !call.return_stats &&
               call.normalized_rank() == 1 && result.dtype() == call.input.dtype() &&
               (!call.weight.defined() || call.weight.sizes() == at::IntArrayRef(size));
  NormCall::for_each_operand(call, [&](const Parameter& parameter, const at::Tensor&) {
    plain &= parameter.feature == Norm::kInput || parameter.feature == Norm::kWeight;
  });
  // Only then are the bits the row kernels', which other layouts get.
  if (!plain || !std::has_single_bit(static_cast<uint64_t>(steps.pairs()))) return false;

  // A missing weight is read as zeros.
  AttentionHeads pass = options(size, call.rotary.interleaved, call.eps,
                                call.weight.defined() ? call.weight_offset : 1);
  pass.rounds_before_weight = call.round_before_weight;
  Tensors copies;
  if (!describe_pass(steps, call.input, result, pass.layer[0], copies)) return false;
  launch_pass(pass, 1, call.input.device());
  return true;
}

}  // namespace fused_norm
