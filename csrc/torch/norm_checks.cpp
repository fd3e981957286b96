// What a norm call must satisfy, and the dtypes and shapes that follow from it.
#include "torch/checks.h"
#include "torch/norm.h"

namespace fused_norm {
namespace {

at::ScalarType promote(at::ScalarType dtype, const at::Tensor& other) {
  // As in PyTorch, a tensor without dimensions widens nothing.
  if (!other.defined() || other.dim() == 0) return dtype;
  return c10::promoteTypes(dtype, other.scalar_type());
}

void check_shapes(const NormCall& call, const Checks& checks) {
  const c10::SymIntArrayRef shape = call.input.sym_sizes();
  if (shape.empty()) checks.fail("input has shape []; it must have at least one dimension");
  const size_t rank = call.normalized_rank();
  const c10::SymIntArrayRef row = shape.slice(shape.size() - std::min(rank, shape.size()));
  if (call.normalized_shape && (rank == 0 || !same_shape(*call.normalized_shape, row))) {
    checks.fail("normalized_shape is ", c10::SymIntArrayRef(*call.normalized_shape),
                "; it must be one or more last dimensions of input's shape, ", shape);
  }
  checks.shape({"out", call.out}, shape, "input's shape");
  if (call.strict) {
    checks.shape({"skip", call.skip}, shape, "input's shape in strict mode");
  } else if (call.in_place) {
    checks.shape({"skip", call.skip}, shape, "input's shape to receive the sum");
  }
  NormCall::for_each_operand(call, [&](const Parameter& parameter, const at::Tensor& tensor) {
    if (&tensor != &call.input)
      checks.broadcasts({parameter.label, tensor}, shape, "input's shape");
  });
  call.rotary.check(checks, shape.slice(0, shape.size() - 1), shape.back());
  checks.allocatable(shape, call.result_dtype());
  if (call.return_sum) checks.allocatable(shape, call.sum_dtype());
}

void check_result(const NormCall& call, const Checks& checks) {
  if (!call.quantized_dtype) {
    checks.floating({"out", call.out});
    checks.floating("out_dtype", call.result_dtype());
    if (call.given_scale.defined() || call.group_size) {
      checks.fail("quantize.dtype is None; it must be float8_e4m3fn, float8_e5m2 or int8");
    }
  } else if (!is_quantized(dtype_of(*call.quantized_dtype))) {
    checks.fail("quantize.dtype is ", dtype_name(*call.quantized_dtype),
                "; it must be float8_e4m3fn, float8_e5m2 or int8");
  } else if (call.out_dtype) {
    checks.fail("out_dtype is ", dtype_name(*call.out_dtype), "; beside quantize it must be None");
  } else {
    checks.dense_on_device({"out", call.out});
  }
  const auto wanted = call.quantized_dtype ? call.quantized_dtype : call.out_dtype;
  if (call.out.defined() && wanted && call.out.scalar_type() != *wanted) {
    checks.fail("out has dtype ", dtype_name(call.out.scalar_type()), "; it must have ",
                call.quantized_dtype ? "quantize.dtype, " : "out_dtype, ", dtype_name(*wanted));
  }
}

void check_scales(const NormCall& call, const Checks& checks) {
  const Argument scale{"quantize.scale", call.given_scale};
  if (scale.tensor.defined()) {
    if (call.group_size) {
      checks.fail("quantize.group_size is ", *call.group_size,
                  "; beside a given scale it must be None");
    }
    if (scale.tensor.scalar_type() != at::kFloat) {
      checks.fail("quantize.scale has dtype ", dtype_name(scale.tensor.scalar_type()),
                  "; it must be float32");
    }
    checks.dense_on_device(scale);
    checks.broadcasts(scale, call.statistics_shape(), "one value for each row");
  }
  if (call.group_size &&
      (*call.group_size < 1 || !same_shape(call.width() % *call.group_size, {0}))) {
    checks.fail("quantize.group_size is ", *call.group_size,
                "; it must be positive and divide the width, ", call.width());
  }
}

void check_targets(const NormCall& call, const Checks& checks) {
  if (!call.in_place && !call.out.defined()) return;
  const Argument input{"input", call.input};
  const Argument skip{"skip", call.skip};
  const Argument out{"out", call.out};
  const auto apart_from_the_rest = [&](Argument target) {
    for_each_of<at::Tensor>(call, [&](const Parameter& parameter, const at::Tensor& tensor) {
      if (tensor.defined() && &tensor != &call.input && &tensor != &call.skip)
        checks.apart(target, {parameter.label, tensor});
    });
  };
  if (call.overwrites_input()) {
    checks.writable(input);
    checks.apart(input, skip);
    apart_from_the_rest(input);
  }
  if (call.in_place) {
    checks.writable(skip);
    checks.apart(skip, input);
    checks.apart(skip, out);
    apart_from_the_rest(skip);
  }
  checks.writable(out);
  checks.same_or_apart(out, input);
  checks.same_or_apart(out, skip);
  apart_from_the_rest(out);
}

}  // namespace

at::ScalarType NormCall::biased_dtype() const {
  return promote(input.scalar_type(), input_bias);
}

at::ScalarType NormCall::scaled_dtype() const {
  return promote(biased_dtype(), input_scale);
}

at::ScalarType NormCall::sum_dtype() const {
  return promote(scaled_dtype(), skip);
}

at::ScalarType NormCall::result_dtype() const {
  return quantized_dtype.value_or(out_dtype.value_or(input.scalar_type()));
}

NormCall::Shape NormCall::statistics_shape() const {
  const c10::SymIntArrayRef shape = input.sym_sizes();
  Shape per_row(shape.begin(), shape.end() - normalized_rank());
  per_row.resize(shape.size(), 1);
  return per_row;
}

c10::SymInt NormCall::width() const {
  c10::SymInt product = 1;
  for (size_t back = 1; back <= normalized_rank(); ++back) product *= input.sym_size(-back);
  return product;
}

void NormCall::check() const {
  TORCH_CHECK_TYPE(eps || !centered, name(), ": eps is None; it must be a number");
  const Checks checks(name(), {"input", input});
  if (!normalized_shape || in_place) checks.present({"skip", skip});
  for_each_operand(*this, [&](const Parameter& parameter, const at::Tensor& tensor) {
    checks.floating({parameter.label, tensor});
  });
  check_result(*this, checks);
  if (eps && !(*eps >= 0)) checks.fail("eps is ", *eps, "; it must be zero or positive");
  checks.finite("eps", eps.value_or(0));
  checks.finite("skip_scale", skip_scale);
  checks.finite("weight_offset", weight_offset);
  if (weight_offset != 0 && !weight.defined()) {
    checks.fail("weight_offset is ", weight_offset, "; without a weight it must be 0");
  }
  if (gate_first && !gate.defined())
    checks.fail("gate_first is True; without a gate it must be False");
  check_shapes(*this, checks);
  if (quantized_dtype) check_scales(*this, checks);
  check_targets(*this, checks);
}

}  // namespace fused_norm
