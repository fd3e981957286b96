// The registered operators. Exported programs store these schemas, so an argument is only ever
// added at the end, with a default.
#include "torch/boxed.h"
#include "torch/gemm_softmax.h"
#include "torch/linear.h"
#include "torch/log_prob.h"
#include "torch/norm.h"
#include "torch/softmax.h"

namespace fused_norm {
namespace {

#define FN_NORM_ARGUMENTS                                                                     \
  "Tensor? weight, Tensor? bias, float? eps, SymInt[]? normalized_shape, bool centered, "     \
  "Tensor? input_bias=None, float skip_scale=1.0, bool strict=False, bool return_sum=False, " \
  "bool return_stats=False, float weight_offset=0.0, bool round_before_weight=False, "        \
  "ScalarType? out_dtype=None, Tensor? input_scale=None, Tensor? gate=None, "                 \
  "bool gate_first=False, ScalarType? code_dtype=None, Tensor? code_scale=None, "             \
  "int? group_size=None, bool column_major_scales=False"
#define FN_SOFTMAX_OPTIONS \
  "float scale=1.0, Tensor? bias=None, Tensor? mask=None, bool is_causal=False, bool log=False"

// What an operator writes. `out` is its first argument, and with kOutAndSkip may be None.
enum class Writes { kInputAndSkip, kOut, kOutAndSkip };

// Each returns the outputs that are new tensors, in order, padded with empty ones:
// functionalisation accepts no list here.
template <Writes kWrites>
struct WritingNorm {
  static constexpr bool kWritesInput = kWrites == Writes::kInputAndSkip;
  static constexpr size_t kReturns = kWritesInput ? 2 : 4;

  static void define(torch::Library& library, const char* name, const char* schema) {
    using torch::CppFunction;
    library.def(schema, {at::Tag::pt2_compliant_tag});
    library.impl(name, c10::DispatchKey::CompositeExplicitAutograd,
                 CppFunction::makeFromBoxedFunction<&backend>());
    library.impl(name, c10::DispatchKey::ADInplaceOrView,
                 CppFunction::makeFromBoxedFunction<&count_versions>());
    library.impl(name, c10::DispatchKey::Autograd, CppFunction::makeFromBoxedFunction<&autograd>());
    library.impl(name, c10::DispatchKey::Negative,
                 CppFunction::makeFromBoxedFunction<&compute_then_copy>());
  }

  static NormCall unbox(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
    const auto arguments = arguments_of(op, stack);
    auto call = unbox_call<NormCall>(arguments.slice(kWritesInput ? 0 : 1));
    call.in_place = kWrites != Writes::kOut;
    if (!kWritesInput) fused_norm::unbox(arguments[0], call.out);
    TORCH_CHECK(call.overwrites_input() == kWritesInput, op.schema().name(),
                ": an in-place call with out or code_dtype is norm_skip_, and any other is norm_");
    return call;
  }

  static void give(const c10::OperatorHandle& op, const NormCall& call, const Tensors& outputs,
                   torch::jit::Stack& stack) {
    torch::jit::drop(stack, op.schema().arguments().size());
    const size_t end = stack.size() + kReturns;
    for (const at::Tensor& output : outputs) {
      if (!output.is_same(call.result_target()) && !output.is_same(call.skip))
        stack.emplace_back(output);
    }
    while (stack.size() < end) stack.emplace_back(call.input.new_empty({0}));
  }

  static void backend(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const NormCall call = unbox(op, *stack);
    give(op, call, call.run(), *stack);
  }

  static void count_versions(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                             torch::jit::Stack* stack) {
    const Tensors targets = unbox(op, *stack).targets();
    const at::AutoDispatchBelowADInplaceOrView guard;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    bump_versions(targets);
  }

  static void autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
    NormCall call = unbox(op, *stack);
    if (tracked_inputs(call).empty() && !is_tracked(call.out)) {
      return redispatch_below_autograd(op, keys, stack);
    }
    for (const at::Tensor& target : call.targets()) check_autograd_allows_write(target);
    compute_then_copy(op, stack);
  }

  // copy_ does what the kernel cannot: it keeps a tensor's autograd history and its lazy sign.
  static void compute_then_copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const NormCall call = unbox(op, *stack);
    call.check();
    NormCall functional = call;
    if (!call.quantized_dtype) functional.out_dtype = call.result_target().scalar_type();
    functional.return_sum |= call.in_place;
    torch::jit::Stack inner;
    functional.for_each_argument(
        [&](const char*, const auto& field) { inner.push_back(box(field)); });
    static const auto norm = c10::Dispatcher::singleton().findSchemaOrThrow("fused_norm::norm", "");
    norm.callBoxed(inner);
    Tensors outputs = pop_tensors(inner);
    const auto deliver = [](at::Tensor& output, const at::Tensor& target) {
      output = target.copy_(output);
    };
    if (call.result_target().defined()) deliver(outputs[0], call.result_target());
    if (call.in_place) deliver(outputs[call.computes_scales() ? 2 : 1], call.skip);
    give(op, call, outputs, *stack);
  }
};

}  // namespace

TORCH_LIBRARY(fused_norm, library) {
  FunctionalOperator<NormCall>::define(library, "norm",
                                       "Tensor input, Tensor? skip, " FN_NORM_ARGUMENTS);
  WritingNorm<Writes::kInputAndSkip>::define(
      library, "norm_",
      "norm_(Tensor(a!) input, Tensor(b!) skip, " FN_NORM_ARGUMENTS ") -> (Tensor, Tensor)");
  WritingNorm<Writes::kOut>::define(
      library, "norm_out",
      "norm_out(Tensor(a!) out, Tensor input, Tensor? skip, " FN_NORM_ARGUMENTS
      ") -> (Tensor, Tensor, Tensor, Tensor)");
  WritingNorm<Writes::kOutAndSkip>::define(
      library, "norm_skip_",
      "norm_skip_(Tensor(a!)? out, Tensor input, Tensor(b!) skip, " FN_NORM_ARGUMENTS
      ") -> (Tensor, Tensor, Tensor, Tensor)");
  FunctionalOperator<SoftmaxCall>::define(library, "softmax",
                                          "Tensor input, int dim, " FN_SOFTMAX_OPTIONS
                                          ", ScalarType? dtype=None, bool empty_is_nan=False");
  FunctionalOperator<GemmSoftmaxCall>::define(
      library, "gemm_softmax",
      "Tensor a, Tensor b, " FN_SOFTMAX_OPTIONS
      ", ScalarType? out_dtype=None, bool return_stats=False, bool empty_is_nan=False");
  FunctionalOperator<LogProbCall>::define(
      library, "linear_log_prob",
      "Tensor input, Tensor weight, Tensor target, Tensor? bias=None, float scale=1.0, int "
      "ignore_index=-100, bool return_entropy=False, int first_index=0, int? vocabulary=None");
  FunctionalOperator<NormLinearCall>::define(
      library, "norm_linear",
      "Tensor input, Tensor[] weights, Tensor?[] biases, str? norm=None, Tensor? norm_weight=None, "
      "Tensor? norm_bias=None, float? eps=None, float weight_offset=0.0, str? activation=None, "
      "bool gated=False");
  FunctionalOperator<LinearSkipCall>::define(
      library, "linear_skip", "Tensor input, Tensor weight, Tensor skip, Tensor? bias=None");
}

}  // namespace fused_norm
