#include "torch/linear_decode.h"

#ifdef FN_WITH_CUDA
#include "gemm/decode/launch.h"
#include "torch/cuda_stream.h"
#endif

#include "torch/checks.h"
#include "torch/execute.h"
#include "torch/gemm.h"
#include "torch/norm.h"

namespace fused_norm {
namespace {

bool runs_along_k(const LinearLayer& layer) {
  return layer.weight.stride(0) <= kMaxDecodeExtent && is_addressable(layer.weight, -1);
}

bool runs_along_n(const LinearLayer& layer) {
  constexpr int64_t kMaxStride = 1 << 20;
  return layer.weight.size(0) % kGroupColumns == 0 && layer.weight.stride(1) <= kMaxStride &&
         is_addressable(layer.weight, -2);
}

}  // namespace

bool runs_decode_kernels(c10::Device device) {
#ifdef FN_WITH_CUDA
  if (device.is_cuda()) return cuda::decode_shared_limit(CurrentStream(device)) > 0;
#endif
  return false;
}

bool suits_decode(const at::Tensor& input, std::span<const LinearLayer> layers) {
  const int64_t k = input.size(-1);
  const auto fits = [](int64_t size) { return size > 0 && size <= kMaxDecodeExtent; };
  return input.is_cuda() && input.element_size() == 2 && fits(k) && k % (kVectorBytes / 2) == 0 &&
         input.numel() <= kMaxDecodeRows * k &&
         plan_control().gemm_request.kind.value_or(GemmKind::kDecode) == GemmKind::kDecode &&
         std::ranges::all_of(layers, [&](const auto& each) { return fits(each.weight.size(0)); }) &&
         (std::ranges::all_of(layers, runs_along_k) || std::ranges::all_of(layers, runs_along_n)) &&
         runs_decode_kernels(input.device());
}

NormPrologue norm_prologue(const NormLinearCall& call) {
  const int64_t k = call.input.size(-1);
  const auto fits = [&](const at::Tensor& parameter) {
    return !parameter.defined() ||
           (parameter.dtype() == call.input.dtype() && is_addressable(parameter, -1));
  };
  if (!call.norm || !fits(call.norm_weight) || !fits(call.norm_bias) || k > NormTeam::kMaxWidth) {
    return {};
  }
  return {.present = true,
          .centered = *call.norm == "layer",
          .weight = view_of(call.norm_weight).data,
          .bias = view_of(call.norm_bias).data,
          .eps = epsilon(call.eps, call.input.scalar_type()).narrow,
          .weight_offset = static_cast<float>(call.weight_offset),
          .inverse_width = static_cast<float>(1 / static_cast<double>(k))};
}

Tensors run_decode(const FusedLinear& call, const NormPrologue& prologue, bool constant_weights) {
  Tensors results;
#ifdef FN_WITH_CUDA
  const int64_t k = call.input.size(-1);
  const int64_t m = call.input.numel() / k;
  Tensors copies;
  // Of a tensor that has `m` rows, which is copied only if their steps differ or it is unaligned.
  const auto rows_of = [&](const at::Tensor& tensor) -> AlignedRows {
    const int64_t width = tensor.size(-1);
    if (tensor.is_contiguous() && is_addressable(tensor, -1))
      return {view_of(tensor).data, 2 * width};
    at::Tensor& matrix = copies.emplace_back(tensor.reshape({m, width}));
    if (!is_addressable(matrix, -1)) matrix = matrix.clone(at::MemoryFormat::Contiguous);
    return {view_of(matrix).data, 2 * matrix.stride(0)};
  };
  Decode decode{.gemm = {.m = static_cast<int>(m),
                         .k = static_cast<int>(k),
                         .dtype = dtype_of(call.input.scalar_type()),
                         .activation = call.activation,
                         .gated = call.gated,
                         .weights_along_n = !std::ranges::all_of(call.layers, runs_along_k),
                         .layers = static_cast<int>(call.layers.size()),
                         .input = rows_of(call.input)},
                .norm = prologue,
                .constant_weights = constant_weights};
  NormCall::Shape shape(call.input.sym_sizes());
  for (size_t i = 0; i < call.layers.size(); ++i) {
    const auto& [weight, bias] = call.layers[i];
    Linear::Layer& layer = decode.gemm.layer[i];
    layer.n = static_cast<int>(weight.size(0));
    layer.weight = {view_of(weight).data, 2 * weight.stride(decode.gemm.weights_along_n ? 1 : 0)};
    if (bias.defined()) layer.bias = view_of(copies.emplace_back(bias.contiguous())).data;
    if (call.gated && i > 0) continue;
    shape.back() = layer.n;
    results.push_back(new_output(shape, call.input.scalar_type(), call.input));
    layer.result = {writable_view_of(results.back()).data, int64_t{2} * layer.n};
  }
  const bool adds = call.skip.defined() && call.skip.dtype() == call.input.dtype();
  if (adds) decode.gemm.skip = rows_of(call.skip.expand(results[0].sizes()));

  const CurrentStream stream(call.input.device());
  if (prologue.present && !normalizes_in_prologue(m, k)) {
    const at::Tensor& normalized =
        copies.emplace_back(new_output({m, k}, call.input.scalar_type(), call.input));
    const AlignedRows rows{writable_view_of(normalized).data, 2 * k};
    cuda::launch_decode_norm(decode, rows, stream);
    decode.gemm.input = rows;
    decode.norm = {};
    decode.constant_weights = true;
  }
  PlanControl& control = plan_control();
  decode.plan = plan_decode({decode.gemm.m, decode.columns(), decode.gemm.k, decode.norm.present},
                            stream.facts().multiprocessors, cuda::decode_shared_limit(stream),
                            control.gemm_request);
  control.last_gemm = {.kind = GemmKind::kDecode,
                       .groups = decode.plan.groups,
                       .stages = decode.plan.stages,
                       .slices = decode.plan.splits};
  cuda::launch_decode(decode, stream);
  if (call.skip.defined() && !adds) results[0] = results[0].add(call.skip).contiguous();
#endif
  return results;
}

}  // namespace fused_norm
