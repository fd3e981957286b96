#include "torch/linear_fused.h"

#include <algorithm>
#include <atomic>
#include <random>

#ifdef FN_WITH_CUDA
#include "gemm/sm90/launch.h"
#include "torch/cuda_stream.h"
#endif

#include "torch/attention_heads.h"
#include "torch/checks.h"
#include "torch/execute.h"
#include "torch/gemm.h"
#include "torch/norm.h"

namespace fused_norm {
namespace {

constexpr int64_t kVectorElements = kVectorBytes / 2;

// `dim` is -1 for k, and -2 for n.
bool weights_run_along(std::span<const LinearLayer> layers, int64_t dim) {
  return std::ranges::all_of(layers,
                             [dim](const auto& each) { return is_addressable(each.weight, dim); });
}

bool has_plain_norm(const LinearSkipCall& call) {
  const auto fits = [&](const at::Tensor& parameter) {
    return !parameter.defined() || parameter.dtype() == call.input.dtype();
  };
  return fits(call.norm_weight) && fits(call.norm_bias);
}

#ifdef FN_WITH_CUDA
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

// Of a bias or a norm's parameter. `copies` keeps it alive.
const std::byte* aligned_vector(const at::Tensor& vector, Tensors& copies) {
  if (!vector.defined()) return nullptr;
  return view_of(copies.emplace_back(is_whole_vectors(vector) ? vector : as_matrix(vector))).data;
}

AlignedRows result_rows(const at::Tensor& result) {
  return {writable_view_of(result).data, 2 * result.size(-1)};
}

// A word that is in no memory, but for a chance of one in 2^64.
uint64_t new_greeting() {
  static std::atomic<uint64_t> next = [] {
    std::random_device source;
    return std::uniform_int_distribution<uint64_t>()(source);
  }();
  return next++;
}

SumNorm describe_norm(const LinearSkipCall& call, const GemmPlan& plan, int m,
                      const at::Tensor& result, Tensors& copies) {
  const int rows = plan.row_blocks(m) * plan.rows();
  const int64_t slots = int64_t{plan.slices} * rows;
  const int64_t warps = std::min<int64_t>(slots / kWarpRows,
                                          facts_of(result.device()).multiprocessors * plan.warps());
  const int64_t slot_words = slots * SumNorm::kSlotWords;
  auto* words = static_cast<uint64_t*>(
      copies.emplace_back(new_output({slot_words + (warps * plan.slices)}, at::kLong, result))
          .mutable_data_ptr());
  return {.result = result_rows(result),
          .weight = aligned_vector(call.norm_weight, copies),
          .bias = aligned_vector(call.norm_bias, copies),
          .eps = epsilon(call.eps, result.scalar_type()).narrow,
          // A missing weight is read as zeros.
          .weight_offset = call.norm_weight.defined() ? static_cast<float>(call.weight_offset) : 1,
          .centered = call.norm == "layer",
          .rounds_before_weight = call.round_before_weight,
          .inverse_width = 1 / static_cast<double>(result.size(-1)),
          .slots = words,
          .slot_rows = rows,
          .flags = words + slot_words,
          .greeting = new_greeting()};
}
#endif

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

LinearPlan FusedLinear::plan() const {
  const DeviceFacts device = facts_of(input.device());
  c10::SmallVector<int64_t, Linear::kMaxLayers> widths;
  for (const LinearLayer& layer : layers) widths.push_back(layer.weight.size(0));
  const int64_t k = input.size(-1);
  LinearProblem problem = linear_problem(input.numel() / std::max<int64_t>(k, 1), k, widths, gated,
                                         activation != Activation::kNone, skip.defined());
  problem.fusable &= device.wgmma && input.element_size() == 2 &&
                     (weights_run_along(layers, -1) || weights_run_along(layers, -2));
  // A skip that broadcasts would have to be expanded in memory.
  problem.fusable &=
      !skip.defined() || (skip.dtype() == input.dtype() && skip.numel() == problem.m * widths[0]);
  problem.has_heads = heads != nullptr && heads->head_size;
  if (problem.has_heads) problem.head_size = head_size_for_epilogue(*heads);
  problem.has_norm = norm != nullptr;
  problem.plain_norm = problem.has_norm && has_plain_norm(*norm);
  PlanControl& control = plan_control();
  const LinearPlan plan = plan_linear(problem, device, control.gemm_request);
  control.last_gemm = static_cast<const GemmPlan&>(plan);
  return plan;
}

void FusedLinear::run(const LinearPlan& plan, std::span<const at::Tensor> results) const {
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
  SumNorm sum_norm;
  if (plan.normalizes) {
    sum_norm = describe_norm(*norm, plan, linear.m, results[0], copies);
    results = results.subspan(1);
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto& [weight, bias] = layers[i];
    linear.layer[i] = {.weight = rows_of(linear.weights_along_n ? weight.t() : weight),
                       .result = i < results.size() ? result_rows(results[i]) : AlignedRows{},
                       .bias = aligned_vector(bias, copies),
                       .n = static_cast<int>(weight.size(0))};
    linear.has_bias |= bias.defined();
  }
  AttentionHeads described;
  if (plan.finishes_heads) described = describe_for_epilogue(*heads, copies);
  cuda::launch_linear(linear, sum_norm, described, plan, stream);
#endif
}

}  // namespace fused_norm
