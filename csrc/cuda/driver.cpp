#include "cuda/driver.h"

#include <stdexcept>
#include <string>

namespace fused_norm::cuda {
namespace {

[[noreturn]] void fail(const std::string& text) {
  throw std::runtime_error("fused_norm: CUDA error: " + text);
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next PyTorch operator would report it again
  std::string text = cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice)
    text += ". Install again on this machine, or with this card in TORCH_CUDA_ARCH_LIST";
  fail(text);
}

void check(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  FN_DRIVER(cuGetErrorString)(status, &text);
  fail(text != nullptr ? text : "unknown");
}

void* driver_function(const char* name) {
  constexpr unsigned kVersion = 12040;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault, nullptr));
  if (function == nullptr) fail(std::string("the driver is too old to have ") + name);
  return function;
}

}  // namespace fused_norm::cuda
