// The registered operators. Exported programs store these schemas, so an argument is only ever
// added at the end, with a default.
#include "ops/boxed.h"
#include "ops/gemm_softmax.h"
#include "ops/log_prob.h"
#include "ops/norm.h"
#include "ops/softmax.h"

namespace fused_norm {
namespace {

#define FN_NORM_ARGUMENTS                                                                     \
  "Tensor? weight, Tensor? bias, float? eps, SymInt[]? normalized_shape, bool centered, "     \
  "Tensor? input_bias=None, float skip_scale=1.0, bool strict=False, bool return_sum=False, " \
  "bool return_stats=False, float weight_offset=0.0, bool round_before_weight=False, "        \
  "ScalarType? out_dtype=None, Tensor? input_scale=None, Tensor? gate=None, "                 \
  "bool gate_first=False, ScalarType? code_dtype=None, Tensor? code_scale=None, "             \
  "int? group_size=None"
#define FN_SOFTMAX_OPTIONS \
  "float scale=1.0, Tensor? bias=None, Tensor? mask=None, bool is_causal=False, bool log=False"

// norm_ writes input and skip. norm_out writes `out`, its first argument. Each returns the other
// outputs in order, padded with empty tensors: functionalisation accepts no list here.
template <bool kInPlace>
struct WritingNorm {
  static constexpr size_t kReturns = kInPlace ? 2 : 4;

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
    auto call = unbox_call<NormCall>(arguments.slice(kInPlace ? 0 : 1));
    call.in_place = kInPlace;
    if (!kInPlace) call.out = arguments[0].toTensor();
    return call;
  }

  static void give(const c10::OperatorHandle& op, const NormCall& call, const Tensors& outputs,
                   torch::jit::Stack& stack) {
    torch::jit::drop(stack, op.schema().arguments().size());
    const size_t first = call.targets().size();
    for (size_t i = first; i < first + kReturns; ++i) {
      stack.emplace_back(i < outputs.size() ? outputs[i] : call.input.new_empty({0}));
    }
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
    const Tensors targets = call.targets();
    NormCall functional = call;
    if (!call.code_dtype) functional.out_dtype = targets[0].scalar_type();
    functional.return_sum |= kInPlace;
    torch::jit::Stack inner;
    functional.for_each_argument(
        [&](const char*, const auto& field) { inner.push_back(box(field)); });
    static const auto norm = c10::Dispatcher::singleton().findSchemaOrThrow("fused_norm::norm", "");
    norm.callBoxed(inner);
    const Tensors outputs = pop_tensors(inner);
    for (size_t i = 0; i < targets.size(); ++i) targets[i].copy_(outputs[i]);
    give(op, call, outputs, *stack);
  }
};

}  // namespace

TORCH_LIBRARY(fused_norm, library) {
  FunctionalOperator<NormCall>::define(library, "norm",
                                       "Tensor input, Tensor? skip, " FN_NORM_ARGUMENTS);
  WritingNorm<true>::define(library, "norm_",
                            "norm_(Tensor(a!) input, Tensor(b!) skip, " FN_NORM_ARGUMENTS
                            ") -> (Tensor, Tensor)");
  WritingNorm<false>::define(
      library, "norm_out",
      "norm_out(Tensor(a!) out, Tensor input, Tensor? skip, " FN_NORM_ARGUMENTS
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
}

}  // namespace fused_norm
