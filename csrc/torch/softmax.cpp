#include "torch/softmax.h"

#include "rows/ops/softmax.h"
#include "torch/execute.h"

namespace fused_norm {
namespace {

// An operand whose address, less a common origin, is the index along one dimension.
class IndexOperand {
 public:
  IndexOperand(std::span<const int64_t> shape, int64_t dim, int64_t first)
      : shape_(shape), strides_(shape.size(), 0), first_(first) {
    strides_[dim] = 1;
  }

  View view() const {
    // One, since an address of zero would mean that the operand is absent.
    return {reinterpret_cast<std::byte*>(1 + first_),
            DType::kByte,
            shape_,
            {strides_.data(), strides_.size()}};
  }

 private:
  std::span<const int64_t> shape_;
  at::DimVector strides_;
  int64_t first_;
};

// An operand with one dimension moved to the end, as movedim would give in several microseconds.
class ColumnsLast {
 public:
  // That dimension is `back` places before the last.
  ColumnsLast(const at::Tensor& tensor, size_t back) : view_(view_of(tensor)) {
    if (back == 0 || !tensor.defined()) return;
    const auto moved = [back](at::DimVector& copy, std::span<const int64_t> given) {
      copy.assign(std::max(back + 1, given.size()) - given.size(), 1);  // where it broadcasts
      copy.append(given.begin(), given.end());
      std::rotate(copy.end() - back - 1, copy.end() - back, copy.end());
      return std::span<const int64_t>(copy.data(), copy.size());
    };
    view_.sizes = moved(sizes_, view_.sizes);
    view_.strides = moved(strides_, view_.strides);
  }
  ColumnsLast(const ColumnsLast&) = delete;

  const View& view() const { return view_; }

 private:
  View view_;
  at::DimVector sizes_;
  at::DimVector strides_;
};

}  // namespace

void check_softcap(std::optional<double> softcap, const Checks& checks) {
  if (!softcap || (*softcap >= SoftCap::kLeast && *softcap <= SoftCap::kMost)) return;
  checks.fail("softcap is ", *softcap, "; it must be positive, from ", SoftCap::kLeast, " to ",
              SoftCap::kMost, ", or None");
}

void SoftmaxOptions::check(const Checks& checks, c10::SymIntArrayRef shape,
                           const char* meaning) const {
  checks.finite("scale", scale);
  check_softcap(softcap, checks);
  checks.floating({"bias", bias});
  checks.broadcasts({"bias", bias}, shape, meaning);
  checks.dense_on_device({"mask", mask});
  if (mask.defined() && mask.scalar_type() != at::kBool) {
    checks.fail("mask has dtype ", dtype_name(mask.scalar_type()),
                "; it must be bool (an additive mask goes in bias)");
  }
  checks.broadcasts({"mask", mask}, shape, meaning);
  if (is_causal && shape.size() < 2) {
    checks.fail("is_causal is True, but ", meaning, " is ", shape,
                "; it must have queries and keys");
  }
}

void run_softmax(const at::Tensor& input, int64_t dim, const SoftmaxOptions& options,
                 const SoftmaxOutputs& outputs, int64_t first_query) {
  const int64_t last = input.dim() - 1;
  const size_t back = last - dim;
  const ColumnsLast tensors[]{
      {input, back}, {outputs.result, back}, {options.bias, back}, {options.mask, back}};
  Operands operands;
  operands[Softmax::kInput] = tensors[0].view();
  operands[Softmax::kResult] = tensors[1].view();
  operands[Softmax::kBias] = tensors[2].view();
  operands[Softmax::kMask] = tensors[3].view();
  operands[Softmax::kMaximum] = view_of(outputs.maximum);
  operands[Softmax::kLogSumExp] = view_of(outputs.log_sum_exp);
  const std::span<const int64_t> shape = operands[Softmax::kInput].sizes;

  std::optional<IndexOperand> queries;
  std::optional<IndexOperand> keys;
  if (options.is_causal) {
    const auto moved = [&](int64_t d) { return d == dim ? last : d - (d > dim ? 1 : 0); };
    operands[Softmax::kQuery] = queries.emplace(shape, moved(last - 1), first_query).view();
    operands[Softmax::kKey] = keys.emplace(shape, moved(last), 0).view();
  }

  CappedSoftmax op;
  op.scale = Constant(options.scale);
  op.empty_divisor = options.empty_divisor();
  op.rows.features.set(Softmax::kScales, options.masks() || options.scale != 1);
  if (options.softcap) op.cap = SoftCap(*options.softcap);
  op.rows.features.set(Softmax::kCaps, options.softcap.has_value());
  op.rows.features.set(Softmax::kLog, options.log);
  op.rows.features.set(Softmax::kTransposedCausal, options.is_causal && dim != last);
  options.softcap ? execute(op, shape, operands, input.device())
                  : execute<Softmax>(op, shape, operands, input.device());
}

Tensors SoftmaxCall::run() const {
  const Checks checks(name(), {"input", input});
  checks.floating({"input", input});
  const at::ScalarType result_dtype = dtype.value_or(input.scalar_type());
  checks.floating("dtype", result_dtype);
  const int64_t rank = std::max<int64_t>(input.dim(), 1);
  TORCH_CHECK_INDEX(dim >= -rank && dim < rank, name(), ": dim is ", dim, "; it must be from ",
                    -rank, " to ", rank - 1);
  check(checks, input.sym_sizes(), "input's shape");
  checks.allocatable(input.sym_sizes(), result_dtype);

  const at::Tensor result = new_output(input.sym_sizes(), result_dtype, input);
  if (input.is_meta() || input.numel() == 0) return {result};
  if (input.dim() == 0) {
    run_softmax(input.view(1), 0, *this, {result.view(1)});
  } else {
    run_softmax(input, dim < 0 ? dim + rank : dim, *this, {result});
  }
  return {result};
}

}  // namespace fused_norm
