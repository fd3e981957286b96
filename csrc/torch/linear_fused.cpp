#include "torch/linear_fused.h"

#include <algorithm>

#ifdef FN_WITH_CUDA
#include "gemm/sm90/launch.h"
#include "torch/cuda_stream.h"
#endif

#include "torch/attention_heads.h"
#include "torch/checks.h"
#include "torch/execute.h"
#include "torch/gemm.h"

namespace fused_norm {
namespace {

constexpr int64_t kVectorElements = kVectorBytes / 2;

bool is_whole_vectors(const at::Tensor& tensor) {
  return tensor.size(-1) % kVectorElements == 0 && is_addressable(tensor, -1);
}

// `dim` is -1 for k, and -2 for n.
bool weights_run_along(std::span<const LinearLayer> layers, int64_t dim) {
  return std::ranges::all_of(layers,
                             [dim](const auto& each) { return is_addressable(each.weight, dim); });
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

// `copies` keeps it alive.
const std::byte* aligned_vector(const at::Tensor& vector, Tensors& copies) {
  if (!vector.defined()) return nullptr;
  return view_of(copies.emplace_back(is_whole_vectors(vector) ? vector : as_matrix(vector))).data;
}

AlignedRows result_rows(const at::Tensor& result) {
  return {writable_view_of(result).data, 2 * result.size(-1)};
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

LinearProblem FusedLinear::problem() const {
  c10::SmallVector<int64_t, Linear::kMaxLayers> widths;
  for (const LinearLayer& layer : layers) widths.push_back(layer.weight.size(0));
  const int64_t k = input.size(-1);
  LinearProblem problem = linear_problem(input.numel() / std::max<int64_t>(k, 1), k, widths, gated,
                                         activation != Activation::kNone, skip.defined());
  problem.fusable &=
      input.element_size() == 2 && (weights_run_along(layers, -1) || weights_run_along(layers, -2));
  // A skip that broadcasts would have to be expanded in memory.
  problem.fusable &=
      !skip.defined() || (skip.dtype() == input.dtype() && skip.numel() == problem.m * widths[0]);
  problem.has_heads = heads != nullptr && heads->head_size;
  if (problem.has_heads) problem.head_size = head_size_for_epilogue(*heads);
  problem.normalizes = before_norm;
  return problem;
}

GemmPlan FusedLinear::plan() const {
  const DeviceFacts device = facts_of(input.device());
  LinearProblem on_device = problem();
  on_device.fusable &= device.wgmma;
  PlanControl& control = plan_control();
  return control.last_gemm.emplace(plan_linear(on_device, device, control.gemm_request));
}

bool FusedLinear::run(const GemmPlan& plan, std::span<const at::Tensor> results) const {
  const bool takes_heads = problem().epilogue_takes_heads(plan);
#ifdef FN_WITH_CUDA
  const CurrentStream stream(input.device());
  const at::Tensor a = as_matrix(input);
  const at::Tensor addend = skip.defined() ? as_matrix(skip) : skip;
  Linear linear{.m = static_cast<int>(a.size(0)),
                .k = static_cast<int>(a.size(1)),
                .dtype = dtype_of(a.scalar_type()),
                .activation = activation,
                .gated = gated,
                .weights_along_n = !weights_run_along(layers, -1),
                .layers = static_cast<int>(layers.size()),
                .input = rows_of(a),
                .skip = rows_of(addend)};
  Tensors copies;
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto& [weight, bias] = layers[i];
    linear.layer[i] = {.weight = rows_of(linear.weights_along_n ? weight.t() : weight),
                       .result = i < results.size() ? result_rows(results[i]) : AlignedRows{},
                       .bias = aligned_vector(bias, copies),
                       .n = static_cast<int>(weight.size(0))};
    linear.has_bias |= bias.defined();
  }
  AttentionHeads described;
  if (takes_heads) described = describe_for_epilogue(*heads, copies);
  cuda::launch_linear(linear, described, plan, stream);
#endif
  return takes_heads;
}

}  // namespace fused_norm
