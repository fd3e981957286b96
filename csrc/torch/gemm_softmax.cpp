#include "torch/gemm_softmax.h"

#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>

#include "torch/gemm.h"

namespace fused_norm {
namespace {

using Shape = c10::SmallVector<c10::SymInt, 6>;

// On the CPU, a batch is taken in pieces whose logits are still in cache for their softmax. So is a
// matrix whose k is short, but each piece packs b again, and so needs enough rows.
constexpr int64_t kCpuBatchBytes = 1 << 20;
constexpr int64_t kCpuShortK = 256;
constexpr int64_t kCpuFewestRows = 512;

Shape result_shape(const GemmSoftmaxCall& call, const Checks& checks) {
  const c10::SymIntArrayRef a = call.a.sym_sizes();
  const c10::SymIntArrayRef b = call.b.sym_sizes();
  if (a.empty()) checks.fail("a has shape []; it must be [..., M, K] or [K]");
  if (b.size() < 2 || !same_shape(a.back(), b[b.size() - 2])) {
    checks.fail("b has shape ", b, "; beside a of shape ", a, " it must be [..., ", a.back(),
                ", N]");
  }
  // From the last dimension to the first.
  Shape shape{b.back()};
  if (a.size() > 1) shape.push_back(a[a.size() - 2]);
  for (size_t back = 3; back <= std::max(a.size(), b.size()); ++back) {
    const c10::SymInt ours = back <= a.size() ? a[a.size() - back] : 1;
    const c10::SymInt theirs = back <= b.size() ? b[b.size() - back] : 1;
    const bool repeats = TORCH_GUARD_OR_FALSE(ours.sym_eq(1));
    if (!repeats && !TORCH_GUARD_OR_FALSE(theirs.sym_eq(1)) && !same_shape(ours, theirs)) {
      checks.fail("b has shape ", b, "; its batch must broadcast with that of a, of shape ", a);
    }
    shape.push_back(repeats ? theirs : ours);
  }
  std::reverse(shape.begin(), shape.end());
  return shape;
}

// Applies `change` to each defined tensor that has one row for each of a's.
template <class Change>
void for_each_rowwise(GemmOperands& p, Change change) {
  for (at::Tensor* tensor : {&p.a, &p.options.bias, &p.options.mask, &p.outputs.result,
                             &p.outputs.maximum, &p.outputs.log_sum_exp}) {
    if (tensor->defined()) change(*tensor);
  }
}

// Gives every tensor the result's rank and, but for b, its rows. Nothing is copied.
void expand(GemmOperands& job) {
  at::DimVector shape(job.outputs.result.sizes());
  for_each_rowwise(job, [&](at::Tensor& tensor) {
    shape.back() = tensor.dim() == 0 ? 1 : tensor.size(-1);
    tensor = tensor.expand(shape);
  });
  std::copy(job.b.sizes().end() - 2, job.b.sizes().end(), shape.end() - 2);
  job.b = job.b.expand(shape);
}

// Matrices that share b become one, as a linear layer's batch does.
void fold_batch(GemmOperands& job) {
  const auto shares_b = [&] {
    return job.outputs.result.dim() > 2 &&
           (job.b.dim() == 2 || job.b.size(-3) == 1 || job.b.stride(-3) == 0);
  };
  if (job.options.is_causal || !shares_b()) return;
  expand(job);
  while (shares_b()) {
    bool viewable = true;
    for_each_rowwise(job, [&](const at::Tensor& t) {
      viewable &= t.size(-3) == 1 || t.size(-2) == 1 || t.stride(-3) == t.stride(-2) * t.size(-2);
    });
    if (!viewable) return;
    for_each_rowwise(job, [](at::Tensor& tensor) { tensor = tensor.flatten(-3, -2); });
    job.b = job.b.select(-3, 0);
  }
}

int64_t count_matrices(const GemmOperands& job) {
  const at::IntArrayRef shape = job.outputs.result.sizes();
  return c10::multiply_integers(shape.begin(), shape.end() - 2);
}

// Splits a GEMM until a piece fits the budget, and passes each through memory.
class WorkspaceRun {
 public:
  explicit WorkspaceRun(int64_t budget) : budget_(budget) {}

  void run(const GemmOperands& job, int64_t first_query = 0) const {
    const at::IntArrayRef shape = job.outputs.result.sizes();
    const auto rows_dim = static_cast<int64_t>(shape.size()) - 2;
    int64_t dim = 0;
    while (dim < rows_dim && shape[dim] == 1) ++dim;
    const bool batched = dim < rows_dim;
    const int64_t each = ceil_div(bytes_needed(job, batched), shape[dim]);
    int64_t step = std::max<int64_t>(1, std::min(budget_, cached_bytes(job, batched, each)) / each);
    if (step >= shape[dim]) return run_piece(job, first_query);

    // Even pieces, in whole tiles of rows where that leaves any.
    const int64_t tile = !batched && step > 128 ? 128 : 1;
    step = ceil_div(even_piece(shape[dim], step / tile * tile), tile) * tile;
    GemmOperands whole = job;
    expand(whole);
    for (int64_t first = 0; first < shape[dim]; first += step) {
      GemmOperands piece = whole;
      const auto narrow = [&](at::Tensor& t) {
        t = t.narrow(dim, first, std::min(step, shape[dim] - first));
      };
      for_each_rowwise(piece, narrow);
      if (batched) narrow(piece.b);
      run(piece, batched ? first_query : first_query + first);
    }
  }

 private:
  static bool in_result(const GemmOperands& job) {
    return job.outputs.result.scalar_type() == logits_dtype(job);
  }

  // Of a piece, whose matrices or rows need `each`.
  static int64_t cached_bytes(const GemmOperands& job, bool batched, int64_t each) {
    if (!job.a.is_cpu()) return INT64_MAX;
    const int64_t bytes = kCpuBatchBytes * at::get_num_threads();
    if (batched) return bytes;
    const bool short_k = job.a.size(-1) <= kCpuShortK && runs_in_panels(job);
    return short_k ? std::max(bytes, kCpuFewestRows * each) : INT64_MAX;
  }

  // The logits, and copies that the GEMM may make of a and of a batch's b.
  static int64_t bytes_needed(const GemmOperands& job, bool batched) {
    const int64_t m = job.a.size(-2);
    const int64_t k = job.a.size(-1);
    const int64_t n = job.b.size(-1);
    const bool panels = runs_in_panels(job);
    const bool copies_a = panels || widens_operands(job) || job.outputs.result.dim() > 3;
    const bool copies_b = copies_a && batched && !panels;
    const int64_t elements = m * (n + 7) + (copies_a ? m * k : 0) + (copies_b ? k * n : 0);
    return count_matrices(job) * elements *
           static_cast<int64_t>(c10::elementSize(logits_dtype(job)));
  }

  static void run_piece(const GemmOperands& job, int64_t first_query) {
    const at::Tensor& result = job.outputs.result;
    const at::Tensor logits = in_result(job) ? result : new_workspace(result.sizes(), job);
    multiply_into(logits, job);
    run_softmax(logits, logits.dim() - 1, job.options, job.outputs, first_query);
  }

  int64_t budget_;
};

void compute(GemmOperands job) {
  if (job.a.dim() == 1) {
    for_each_rowwise(job, [](at::Tensor& tensor) {
      if (tensor.dim() > 0) tensor = tensor.unsqueeze(-2);
    });
  }
  fold_batch(job);
  const GemmPlan plan = plan_for(problem_of(job, count_matrices(job)), job.a.device());
  if (plan.kind == GemmKind::kWorkspace) {
    WorkspaceRun(plan.workspace_bytes).run(job);
  } else {
    run_fused(std::move(job), plan);
  }
}

}  // namespace

Tensors GemmSoftmaxCall::run() const {
  const Checks checks(name(), {"a", a});
  checks.present({"b", b});
  checks.floating({"a", a});
  checks.floating({"b", b});
  const at::ScalarType dtype =
      out_dtype.value_or(c10::promoteTypes(a.scalar_type(), b.scalar_type()));
  checks.floating("out_dtype", dtype);
  Shape shape = result_shape(*this, checks);
  if (is_causal && a.dim() == 1)
    checks.fail("is_causal is True, but a has shape ", a.sym_sizes(), "; it must be [..., M, K]");
  check(checks, shape, "the product's shape");
  checks.allocatable(shape, dtype);

  SoftmaxOutputs outputs{new_output(shape, dtype, a)};
  if (return_stats) {
    shape.back() = 1;
    outputs.maximum = new_output(shape, at::kFloat, a);
    outputs.log_sum_exp = new_output(shape, at::kFloat, a);
  }
  if (!a.is_meta() && outputs.result.numel() > 0) {
    with_fitting_clusters([&] { compute({a, b, *this, outputs}); });
  } else if (!a.is_meta() && return_stats) {
    outputs.maximum.fill_(kMinusInfinity);
    outputs.log_sum_exp.fill_(kMinusInfinity);
  }
  if (!return_stats) return {outputs.result};
  return {outputs.result, outputs.maximum, outputs.log_sum_exp};
}

}  // namespace fused_norm
