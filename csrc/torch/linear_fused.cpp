#include "torch/linear_fused.h"

#include <algorithm>

#ifdef FN_WITH_CUDA
#include "gemm/sm90/launch.h"
#include "torch/cuda_stream.h"
#endif

#include "torch/checks.h"
#include "torch/execute.h"
#include "torch/gemm.h"

namespace fused_norm {
namespace {

constexpr int64_t kVectorElements = kVectorBytes / 2;

bool is_whole_vectors(const at::Tensor& tensor) {
  return tensor.size(-1) % kVectorElements == 0 && is_addressable(tensor, -1);
}

// A matrix of the tensor's rows, which is a copy only if TMA could not address them.
at::Tensor as_matrix(const at::Tensor& tensor) {
  const at::Tensor matrix = tensor.reshape({-1, tensor.size(-1)});
  return is_whole_vectors(matrix) ? matrix : matrix.clone(at::MemoryFormat::Contiguous);
}

AlignedRows rows_of(const at::Tensor& matrix) {
  if (!matrix.defined()) return {};
  return {view_of(matrix).data, 2 * (matrix.size(0) == 1 ? matrix.size(1) : matrix.stride(0))};
}

}  // namespace

LinearProblem linear_problem(int64_t m, int64_t k, std::span<const int64_t> widths, bool gated,
                             bool activates, bool adds) {
  LinearProblem problem{m, 0, k, k > 0 && k % kVectorElements == 0};
  for (const int64_t width : widths) {
    problem.n += ceil_div(width, kBox) * kBox;
    problem.fusable &= width > 0 && width % kVectorElements == 0;
  }
  problem.layers = static_cast<int>(widths.size());
  problem.activates = activates;
  problem.gated = gated;
  problem.adds = adds;
  return problem;
}

GemmPlan FusedLinear::plan() const {
  c10::SmallVector<int64_t, Linear::kMaxLayers> widths;
  for (const LinearLayer& layer : layers) widths.push_back(layer.weight.size(0));
  const int64_t k = input.size(-1);
  LinearProblem problem = linear_problem(input.numel() / std::max<int64_t>(k, 1), k, widths, gated,
                                         activation != Activation::kNone, skip.defined());
  const DeviceFacts device = facts_of(input.device());
  problem.fusable &= device.wgmma && input.element_size() == 2 &&
                     std::ranges::all_of(layers, is_whole_vectors, &LinearLayer::weight);
  // A skip that broadcasts would have to be expanded in memory.
  problem.fusable &=
      !skip.defined() || (skip.dtype() == input.dtype() && skip.numel() == problem.m * widths[0]);
  PlanControl& control = plan_control();
  return control.last_gemm.emplace(plan_linear(problem, device, control.gemm_request));
}

void FusedLinear::run(const GemmPlan& plan, std::span<const at::Tensor> results) const {
#ifdef FN_WITH_CUDA
  const CurrentStream stream(input.device());
  const at::Tensor a = as_matrix(input);
  const at::Tensor addend = skip.defined() ? as_matrix(skip) : skip;
  Linear linear{.m = static_cast<int>(a.size(0)),
                .k = static_cast<int>(a.size(1)),
                .dtype = dtype_of(a.scalar_type()),
                .activation = activation,
                .gated = gated,
                .layers = static_cast<int>(layers.size()),
                .input = rows_of(a),
                .skip = rows_of(addend)};
  Tensors biases;
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto& [weight, bias] = layers[i];
    Linear::Layer& layer = linear.layer[i];
    layer = {.weight = rows_of(weight), .n = static_cast<int>(weight.size(0))};
    if (i < results.size())
      layer.result = {writable_view_of(results[i]).data, int64_t{2} * layer.n};
    if (!bias.defined()) continue;
    linear.has_bias = true;
    layer.bias = view_of(biases.emplace_back(is_whole_vectors(bias) ? bias : as_matrix(bias))).data;
  }
  cuda::launch_linear(linear, plan, stream);
#endif
}

}  // namespace fused_norm
