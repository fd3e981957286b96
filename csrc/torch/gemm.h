// What gemm_softmax and the heads share: planning a GEMM, and the two ways to compute it.
#pragma once

#include <ATen/core/Tensor.h>

#include "gemm/head.h"
#include "gemm/plan/gemm_plan.h"
#include "torch/softmax.h"

namespace fused_norm {

// Of the device's current stream; none for the CPU.
DeviceFacts facts_of(c10::Device device);

// Whether TMA can address a half-precision tensor with `dim`, from the end, as its contiguous one.
bool is_addressable(const at::Tensor& tensor, int64_t dim);

// For a tensor that TMA can address neither way, what `addressable` copies.
int64_t bytes_to_copy(const at::Tensor& tensor);
at::Tensor addressable(const at::Tensor& tensor);
// With contiguous rows that TMA can address.
at::Tensor aligned_copy(const at::Tensor& tensor);

// The nearest float32 that makes NaN of neither 0 nor infinity.
float normal_float(double factor);

// softmax(a @ b) for a [..., m, k] and b [..., k, n], which broadcast to the result's batch.
struct GemmOperands {
  at::Tensor a;
  at::Tensor b;
  SoftmaxOptions options;
  SoftmaxOutputs outputs;
};

// The dtype in which a @ b is accumulated: float32 or float64.
at::ScalarType logits_dtype(const GemmOperands& job);

// Whether `multiply_into` uses multiply_on_cpu, which may copy a but never b.
bool runs_in_panels(const GemmOperands& job);

// Whether `multiply_into` first converts a and b to logits_dtype.
bool widens_operands(const GemmOperands& job);

// `batch` counts the matrices. Without a result in `job`, it is a language model's head.
GemmProblem problem_of(const GemmOperands& job, int64_t batch);

// Follows what a test has requested, and then `kind` if there is one.
GemmPlan plan_for(const GemmProblem& problem, c10::Device device,
                  std::optional<GemmKind> kind = {});

// logits = a @ b, through ATen, with no rounding to half precision.
void multiply_into(const at::Tensor& logits, const GemmOperands& job);

// Room for logits of this shape, with rows aligned as cuBLAS's fastest kernels need.
at::Tensor new_workspace(at::IntArrayRef shape, const GemmOperands& job);

// Runs a plan that needs no workspace. Of a head, that is the GEMM alone.
void run_fused(GemmOperands job, const GemmPlan& plan, const Head* head = nullptr);

void run_merge(const LogProbMerge& merge, c10::Device device);

}  // namespace fused_norm
