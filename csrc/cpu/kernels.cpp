// Compiled once per instruction set, which CPU_CAPABILITY names.
//
// An inline library function that was emitted here could be chosen by the linker for callers on
// any processor. Hence `flatten`, which leaves none; .ci/run checks the objects for it.
#include "cpu/kernels.h"

#include "core/norm.h"
#include "cpu/row.h"

namespace fused_norm::cpu::CPU_CAPABILITY {
namespace {

template <class Op, class Io>
[[gnu::flatten, gnu::noinline]] void run_as(const Op& shared_op, uint32_t begin, uint32_t end) {
  const Op op = shared_op;  // stores cannot alias a local, so its fields stay in registers
  alignas(64) std::array<typename Io::Real, kMaxResidentWidth> cache;
  for (uint32_t index = begin; index < end; ++index) {
    Row<Op, Io> row(op, op.rows.features, index, cache.data());
    op.run(row);
  }
}

}  // namespace

template <class Op>
void run_rows(const Op& op, Access access, uint32_t begin, uint32_t end) {
  if (access == Access::kDouble) return run_as<Op, Io<double, void>>(op, begin, end);
  if (access == Access::kMixed) return run_as<Op, Io<float, void>>(op, begin, end);
  visit<float>(op.rows.dtype(0), [&]<class T>(T) { run_as<Op, Io<float, T>>(op, begin, end); });
}

template void run_rows(const Norm&, Access, uint32_t, uint32_t);

}  // namespace fused_norm::cpu::CPU_CAPABILITY
