#include "torch/gemm.h"

#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <array>

#ifdef FN_WITH_CUDA
#include "gemm/cuda/launch.h"
#include "gemm/sm90/launch.h"
#include "torch/cublas.h"
#include "torch/cuda_stream.h"
#endif

#include "torch/cpu_gemm.h"
#include "torch/execute.h"

namespace fused_norm {
namespace {

constexpr int64_t kAlignedElements = 8;
// An operand that TMA cannot address is copied first, if it is no larger than this.
constexpr int64_t kMaxCopiedBytes = 32 << 20;
constexpr size_t kMaxCopiedForBlas = 8 << 20;  // beside a workspace

bool has_half_operands(const GemmOperands& job) {
  return job.a.scalar_type() == job.b.scalar_type() && job.a.element_size() == 2;
}

at::Tensor new_aligned(at::IntArrayRef shape, at::ScalarType dtype, const at::Tensor& like) {
  at::DimVector padded(shape);
  padded.back() = ceil_div(padded.back(), kAlignedElements) * kAlignedElements;
  return new_output(c10::fromIntArrayRefSlow(padded), dtype, like).narrow(-1, 0, shape.back());
}

bool is_addressable_either_way(const at::Tensor& tensor) {
  return is_addressable(tensor, -1) || is_addressable(tensor, -2);
}

at::Tensor without_repeats(at::Tensor tensor) {
  for (int64_t d = 0; d < tensor.dim() - 2; ++d) {
    if (tensor.stride(d) == 0) tensor = tensor.narrow(d, 0, 1);
  }
  return tensor;
}

// cuBLAS's fast kernels for tensor cores also want whole vectors along the contiguous dimension.
bool suits_blas(const at::Tensor& tensor) {
  return std::ranges::any_of(std::array{-1, -2}, [&](int64_t dim) {
    return is_addressable(tensor, dim) && tensor.size(dim) % kAlignedElements == 0;
  });
}

bool copy_suits_blas(const at::Tensor& a) {
  return a.size(-1) % kAlignedElements == 0 && without_repeats(a).nbytes() <= kMaxCopiedForBlas;
}

// cuBLAS takes up to eight times as long for an n that is no multiple of 8, and longest for an odd
// one. Taking its last columns apart costs two launches.
bool splits_columns(const at::Tensor& logits, const at::Tensor& b) {
  const int64_t m = logits.size(-2);
  const int64_t n = logits.size(-1);
  if (n < kAlignedElements || n % kAlignedElements == 0 || !is_addressable(b, -2)) return false;
  return logits.numel() / m * std::max<int64_t>(m, kBox) * b.size(-2) >=
         (n % 2 == 1 ? 1 << 27 : 1 << 30);
}

// Whether each line along `dim`, which is that of k, is made of aligned vectors.
bool has_whole_vectors(const at::Tensor& tensor, int64_t dim) {
  const int64_t length = kVectorBytes / tensor.element_size();
  bool whole = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kVectorBytes == 0 &&
               tensor.stride(dim) == 1 && tensor.size(dim) % length == 0;
  for (int64_t d = -tensor.dim(); d < 0; ++d)
    whole = whole && (d == dim || tensor.size(d) == 1 || tensor.stride(d) % length == 0);
  return whole;
}

// Whether `multiply_into` makes a half-precision `a` contiguous first.
bool copies_for_blas(const at::Tensor& a, const at::Tensor& b) {
  return a.is_cuda() && a.element_size() == 2 && a.size(-2) > 1 && !suits_blas(a) &&
         suits_blas(b) && copy_suits_blas(a);
}

// For `a` as it is, or as it will be if it `is_copied`.
std::optional<DirectPlan> direct_plan_for(const at::Tensor& a, const at::Tensor& b, int64_t batch,
                                          bool is_copied = false) {
  if (!a.is_cuda() || a.scalar_type() != b.scalar_type() || a.scalar_type() == at::kDouble ||
      !(is_copied || has_whole_vectors(a, -1)) || !has_whole_vectors(b, -2))
    return {};
  const DirectProblem problem{batch, a.size(-2), b.size(-1), a.size(-1),
                              static_cast<int>(a.element_size())};
  return plan_direct(problem, facts_of(a.device()), plan_control().direct_request);
}

// All three have rank 3.
void multiply_stacks(at::Tensor result, const at::Tensor& a, const at::Tensor& b) {
#ifdef FN_WITH_CUDA
  const auto& plan = plan_control().last_direct = direct_plan_for(a, b, result.size(0));
  if (plan) {
    const auto matrices = [](const at::Tensor& tensor, size_t back) {
      const View view = view_of(tensor);
      return DirectGemm::Matrices{view.data, view.step_from_back(2), view.step_from_back(back)};
    };
    const DirectGemm gemm{matrices(a, 1),
                          matrices(b, 0),
                          matrices(result, 1),
                          static_cast<int>(a.size(1)),
                          static_cast<int>(b.size(2)),
                          static_cast<int>(a.size(2) * a.element_size())};
    return cuda::launch_direct(gemm, static_cast<int>(result.size(0)), dtype_of(a.scalar_type()),
                               *plan, CurrentStream(a.device()));
  }
  if (a.scalar_type() != result.scalar_type()) return multiply_halves(result, a, b);
#endif
  if (result.size(0) > 1) {
    at::bmm_out(result, a, b);
  } else {
    result = result[0];
    at::mm_out(result, a[0], b[0]);
  }
}

#ifdef FN_WITH_CUDA
// The first row of each of a tensor's matrices, and the step to the next row.
class FirstRows {
 public:
  explicit FirstRows(const at::Tensor& tensor) : whole_(view_of(tensor)) {
    const size_t rank = whole_.sizes.size();
    for (size_t d = 0; d < rank; ++d) {
      if (d + 2 == rank) continue;
      sizes_.push_back(whole_.sizes[d]);
      strides_.push_back(whole_.strides[d]);
    }
  }

  View view() const {
    return {whole_.data,
            whole_.dtype,
            {sizes_.data(), sizes_.size()},
            {strides_.data(), strides_.size()}};
  }
  int64_t row_step() const { return whole_.step_from_back(1); }

 private:
  View whole_;
  at::DimVector sizes_;
  at::DimVector strides_;
};

at::Tensor new_totals(const at::Tensor& result) {
  at::DimVector shape(result.sizes());
  shape.back() = ceil_div(shape.back(), kSliceTile) * int64_t{sizeof(Totals) / sizeof(float)};
  return new_output(c10::fromIntArrayRefSlow(shape), at::kFloat, result);
}

// Records which way a or b runs in memory. Its dimension `k_dim` is that of k.
void describe_factor(Gemm& gemm, int slot, const at::Tensor& tensor, int64_t k_dim) {
  const bool k_major = is_addressable(tensor, k_dim);
  const int64_t strided = (k_dim == -1) == k_major ? -2 : -1;
  const int64_t step = 2 * (tensor.size(strided) == 1 ? kAlignedElements : tensor.stride(strided));
  gemm.batch.column_step[slot] = k_major ? 2 : step;
  gemm.row_step[slot] = k_major ? step : 2;
}
#endif

// In sequence, their roundings could add up.
Partial merge_by_halves(const Partial* partials, int64_t step, int64_t count) {
  if (count == 1) return *partials;
  const int64_t half = count / 2;
  return merge_by_halves(partials, step, half)
      .merged(merge_by_halves(partials + half * step, step, count - half));
}

}  // namespace

DeviceFacts facts_of(c10::Device device) {
#ifdef FN_WITH_CUDA
  if (device.is_cuda()) return CurrentStream(device).facts();
#endif
  return {};
}

bool is_addressable(const at::Tensor& tensor, int64_t dim) {
  bool aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  for (int64_t d = -tensor.dim(); d < 0; ++d) {
    const int64_t stride = tensor.stride(d);
    if (tensor.size(d) == 1) continue;
    aligned = aligned &&
              (d == dim ? stride == 1 : stride % kAlignedElements == 0 && (stride > 0 || d < -2));
  }
  return aligned;
}

int64_t bytes_to_copy(const at::Tensor& tensor) {
  return is_addressable_either_way(tensor) ? 0
                                           : static_cast<int64_t>(without_repeats(tensor).nbytes());
}

at::Tensor addressable(const at::Tensor& tensor) {
  if (is_addressable_either_way(tensor)) return tensor;
  if (tensor.stride(-2) < tensor.stride(-1) && tensor.stride(-2) > 0)
    return addressable(tensor.mT()).mT();
  return aligned_copy(without_repeats(tensor));
}

at::Tensor aligned_copy(const at::Tensor& tensor) {
  return new_aligned(tensor.sizes(), tensor.scalar_type(), tensor).copy_(tensor);
}

float normal_float(double factor) {
  return static_cast<float>(
      std::copysign(std::clamp<double>(std::abs(factor), FLT_MIN, FLT_MAX), factor));
}

at::ScalarType logits_dtype(const GemmOperands& job) {
  const auto wide = [](const at::Tensor& t) {
    return t.defined() && t.scalar_type() == at::kDouble;
  };
  return wide(job.a) || wide(job.b) || wide(job.options.bias) || wide(job.outputs.result)
             ? at::kDouble
             : at::kFloat;
}

bool runs_in_panels(const GemmOperands& job) {
  const auto& [a, b, options, outputs] = job;
  if (!a.is_cpu() || logits_dtype(job) != at::kFloat || a.size(-1) == 0) return false;
  if (a.scalar_type() != at::kFloat || b.scalar_type() != at::kFloat) return true;
  // For one row, ATen reads a contiguous float32 b in order, and panels would go across it.
  if (a.size(-2) == 1) return !b.is_contiguous();
  // Without AVX-512, its large GEMMs are up to a quarter faster: it packs `a` too.
  return a.size(-2) < 512 || b.size(-1) < 256 || cpu_instruction_set() == "AVX512";
}

bool widens_operands(const GemmOperands& job) {
  const at::ScalarType dtype = logits_dtype(job);
  if (job.a.scalar_type() == dtype && job.b.scalar_type() == dtype) return false;
  if (runs_in_panels(job)) return false;
  return !has_half_operands(job) || dtype == at::kDouble ||
         (job.a.scalar_type() == at::kBFloat16 && !facts_of(job.a.device()).bfloat16_gemm);
}

GemmProblem problem_of(const GemmOperands& job, int64_t batch) {
  const auto& [a, b, options, outputs] = job;
  GemmProblem problem{batch, a.size(-2), b.size(-1), a.size(-1)};
  problem.log_prob = !outputs.result.defined();
  problem.half_result = !problem.log_prob && outputs.result.element_size() == 2;
  if (facts_of(a.device()).wgmma && has_half_operands(job) && logits_dtype(job) == at::kFloat) {
    const int64_t copied = bytes_to_copy(a) + bytes_to_copy(b);
    problem.copied = copied > 0;
    problem.fusable = copied <= kMaxCopiedBytes * (problem.log_prob ? 1 : 8);
    problem.aligned = suits_blas(b) && (suits_blas(a) || copy_suits_blas(a));
    const bool copies = copies_for_blas(a, b);
    if (const auto direct = direct_plan_for(a, b, batch, copies)) {
      constexpr double kCopyTime = 2.5;  // microseconds; a fused plan may not need that copy
      problem.direct_time = direct->time + (copies && !problem.copied ? kCopyTime : 0);
    }
  }
  return problem;
}

GemmPlan plan_for(const GemmProblem& problem, c10::Device device, std::optional<GemmKind> kind) {
  PlanControl& control = plan_control();
  GemmRequest request = control.gemm_request;
  if (!request.kind) request.kind = kind;
  return control.last_gemm.emplace(plan_gemm(problem, facts_of(device), request));
}

void multiply_into(const at::Tensor& logits, const GemmOperands& job) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType dtype = logits.scalar_type();
  if (runs_in_panels(job)) {
    return multiply_on_cpu(logits, without_repeats(job.a), job.b);
  }
  const bool widens = widens_operands(job);
  at::Tensor a = widens ? without_repeats(job.a).to(dtype) : job.a;
  at::Tensor b = widens ? without_repeats(job.b).to(dtype) : job.b;
  const int64_t m = a.size(-2);
  const int64_t n = b.size(-1);
  const int64_t k = a.size(-1);
  const bool on_tensor_cores = logits.is_cuda() && a.element_size() == 2 && m > 1 && k > 0;
  if (k > 0 && copies_for_blas(a, b)) a = without_repeats(a).clone(at::MemoryFormat::Contiguous);
  if (k == 0) {
    logits.zero_();
  } else if (on_tensor_cores && splits_columns(logits, b) &&
             !direct_plan_for(a, b, logits.numel() / (m * n))) {
    const auto multiply_columns = [&](const at::Tensor& target, int64_t first) {
      multiply_into(target, {a, b.narrow(-1, first, target.size(-1)), job.options, job.outputs});
    };
    multiply_columns(logits.narrow(-1, 0, n - n % kAlignedElements), 0);
    at::Tensor last = logits.narrow(-1, n - kAlignedElements, kAlignedElements);
    const at::Tensor aligned = new_workspace(last.sizes(), job);
    multiply_columns(aligned, n - kAlignedElements);
    last.copy_(aligned);
  } else {
    const auto stacked = [&](const at::Tensor& t) {
      if (logits.numel() == m * n) return t.view({1, t.size(-2), t.size(-1)});
      at::DimVector shape(logits.sizes());
      std::copy(t.sizes().end() - 2, t.sizes().end(), shape.end() - 2);
      // A copy, where one is needed, keeps the order in memory.
      const bool transposed = t.stride(-2) < t.stride(-1);
      return transposed ? t.expand(shape).mT().flatten(0, -3).mT() : t.expand(shape).flatten(0, -3);
    };
    multiply_stacks(logits.view({-1, m, n}), stacked(a), stacked(b));
  }
}

at::Tensor new_workspace(at::IntArrayRef shape, const GemmOperands& job) {
  // The CPU's batched GEMM would copy a result with gaps between its rows.
  if (job.a.is_cpu()) return new_output(c10::fromIntArrayRefSlow(shape), logits_dtype(job), job.a);
  return new_aligned(shape, logits_dtype(job), job.a);
}

void run_fused(GemmOperands job, const GemmPlan& plan, const Head* head) {
#ifdef FN_WITH_CUDA
  auto& [a, b, options, outputs] = job;
  const CurrentStream stream(a.device());
  a = addressable(a);
  b = addressable(b);
  Gemm gemm;
  gemm.m = static_cast<int>(a.size(-2));
  gemm.n = static_cast<int>(b.size(-1));
  gemm.k = static_cast<int>(a.size(-1));
  gemm.scale = static_cast<float>(options.softcap.value_or(options.scale));
  if (options.softcap) gemm.before_tanh = normal_float(options.scale / *options.softcap);
  gemm.log = options.log;
  gemm.causal = options.is_causal;
  gemm.empty_divisor = options.empty_divisor();

  const at::Tensor totals =
      plan.kind == GemmKind::kRescale ? new_totals(outputs.result) : at::Tensor();
  const std::array<std::pair<int, FirstRows>, 8> tensors{
      {{Gemm::kA, FirstRows(a)},
       {Gemm::kB, FirstRows(b)},
       {Gemm::kResult, FirstRows(outputs.result)},
       {Gemm::kBias, FirstRows(options.bias)},
       {Gemm::kMask, FirstRows(options.mask)},
       {Gemm::kMaximum, FirstRows(outputs.maximum)},
       {Gemm::kLogSumExp, FirstRows(outputs.log_sum_exp)},
       {Gemm::kTotals, FirstRows(totals)}}};
  Operands operands;
  for (const auto& [slot, rows] : tensors) {
    operands[slot] = rows.view();
    gemm.row_step[slot] = rows.row_step();
  }
  gemm.row_step[Gemm::kResult] = gemm.n * size_of(operands[Gemm::kResult].dtype);  // of one row too
  const RowBatches batches(operands[outputs.result.defined() ? Gemm::kResult : Gemm::kB].sizes,
                           operands);
  for (int64_t batch = 0; batch < batches.size(); ++batch) {
    batches.describe(batch, gemm.batch);
    describe_factor(gemm, Gemm::kA, a, -1);
    describe_factor(gemm, Gemm::kB, b, -2);
    head == nullptr ? cuda::launch_gemm(gemm, plan, stream)
                    : cuda::launch_head(gemm, *head, plan, stream);
  }
  if (!totals.defined()) return;
  const RescalePass pass{operands[Gemm::kResult].data,
                         reinterpret_cast<const Totals*>(operands[Gemm::kTotals].data),
                         reinterpret_cast<float*>(operands[Gemm::kMaximum].data),
                         reinterpret_cast<float*>(operands[Gemm::kLogSumExp].data),
                         static_cast<uint32_t>(outputs.result.numel() / gemm.n),
                         static_cast<uint32_t>(ceil_div(gemm.n, RescalePass::kColumnsPerWarp)),
                         gemm.n,
                         ceil_div(gemm.n, kSliceTile),
                         plan.tiles_per_slice,
                         gemm.log,
                         gemm.empty_divisor};
  cuda::launch_rescale_pass(pass, operands[Gemm::kResult].dtype, stream);
#endif
}

void run_merge(const LogProbMerge& merge, c10::Device device) {
#ifdef FN_WITH_CUDA
  if (device.is_cuda()) return cuda::launch_merge(merge, nullptr, CurrentStream(device));
#endif
  for (int64_t token = 0; token < merge.tokens; ++token)
    merge.finish(token, merge_by_halves(merge.partials + token, merge.tokens, merge.slices));
}

}  // namespace fused_norm
