// The registered operators.
#include "torch/boxed.h"
#include "torch/cached_attention.h"
#include "torch/choose_tokens.h"
#include "torch/gemm_softmax.h"
#include "torch/linear.h"
#include "torch/log_prob.h"
#include "torch/norm.h"
#include "torch/softmax.h"

namespace fused_norm {
namespace {

// What an operator writes. `out` is its first argument, and with kOutAndSkip may be None.
enum class Writes { kInputAndSkip, kOut, kOutAndSkip };

// Each returns the outputs that are new tensors, in order, padded with empty ones:
// functionalisation accepts no list here.
template <Writes kWrites>
struct WritingNorm {
  static constexpr bool kWritesInput = kWrites == Writes::kInputAndSkip;
  static constexpr size_t kReturns = kWritesInput ? 2 : 4;

  // `up_to_skip` are the first arguments, which say what is written.
  static void define(torch::Library& library, const char* name, const char* up_to_skip) {
    using torch::CppFunction;
    const std::string schema =
        std::format("{}({}, {}) -> (Tensor, Tensor{})", name, up_to_skip,
                    schema_arguments<NormCall>(2), kWritesInput ? "" : ", Tensor, Tensor");
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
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
    NormCall::for_each_argument(
        functional, [&](const Parameter&, const auto& field) { inner.push_back(box(field)); });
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

void cached_attention(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, *stack);
  at::Tensor result = unbox_call<CachedAttentionCall>(arguments).run();
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(std::move(result));
}

}  // namespace

TORCH_LIBRARY(fused_norm, library) {
  FunctionalOperator<NormCall>::define(library, "norm");
  WritingNorm<Writes::kInputAndSkip>::define(library, "norm_", "Tensor(a!) input, Tensor(b!) skip");
  WritingNorm<Writes::kOut>::define(library, "norm_out",
                                    "Tensor(a!) out, Tensor input, Tensor? skip");
  WritingNorm<Writes::kOutAndSkip>::define(library, "norm_skip_",
                                           "Tensor(a!)? out, Tensor input, Tensor(b!) skip");
  FunctionalOperator<SoftmaxCall>::define(library, "softmax");
  FunctionalOperator<GemmSoftmaxCall>::define(library, "gemm_softmax");
  FunctionalOperator<LogProbCall>::define(library, "linear_log_prob");
  FunctionalOperator<TopKCall>::define(library, "linear_top_k");
  FunctionalOperator<SampleCall>::define(library, "linear_sample");
  FunctionalOperator<NormLinearCall>::define(library, "norm_linear");
  FunctionalOperator<LinearSkipCall>::define(library, "linear_skip");
  library.def(std::format("cached_attention(Tensor(a!) keys, Tensor(b!) values, {}) -> Tensor",
                          schema_arguments<CachedAttentionCall>(2))
                  .c_str(),
              {at::Tag::pt2_compliant_tag});
  library.impl("cached_attention", c10::DispatchKey::CompositeExplicitAutograd,
               torch::CppFunction::makeFromBoxedFunction<&cached_attention>());
}

}  // namespace fused_norm
