// Compiled once per instruction set, which CPU_CAPABILITY names.
//
// An inline library function that was emitted here could be chosen by the linker for callers on
// any processor. Hence `flatten`, which leaves none; .ci/run checks the objects for it.
#include "cpu/kernels.h"

#include <memory>

#include "core/log_prob.h"
#include "core/norm.h"
#include "core/softmax.h"
#include "cpu/row.h"

namespace fused_norm::cpu::CPU_CAPABILITY {
namespace {

struct alignas(64) Cache {
  std::byte bytes[kCacheBytes];
};

// Allocated on a thread's first call. Pages beyond its widest row are never touched.
FN_OUT_OF_LINE std::byte* thread_cache() {
  thread_local const std::unique_ptr<Cache> cache(new Cache);
  return cache->bytes;
}

template <class Op, class Io, int kForm, bool kResident>
FN_OUT_OF_LINE void run_as(const Op& shared_op, uint32_t begin, uint32_t end) {
  const Op op = shared_op;  // stores cannot alias a local, so its fields stay in registers
  auto* const values = reinterpret_cast<typename Io::Real*>(thread_cache());
  for (uint32_t index = begin; index < end; ++index) {
    Row<Op, Io, Op::kForms[kForm], kResident> row(op, index, values);
    op.run(row);
  }
}

template <class Op, class Io, int kForm = 0>
void run_in_form(const Op& op, uint32_t begin, uint32_t end) {
  const bool wide = op.rows.width > kCacheBytes / static_cast<int>(sizeof(typename Io::Real));
  if constexpr (kForm < kGeneralForm<Op>) {
    if (wide || !Op::kForms[kForm].matches(op.rows.features)) {
      return run_in_form<Op, Io, kForm + 1>(op, begin, end);
    }
  } else if (wide) {
    return run_as<Op, Io, kForm, false>(op, begin, end);
  }
  run_as<Op, Io, kForm, true>(op, begin, end);
}

}  // namespace

template <class Op>
[[gnu::flatten]] void run_rows(const Op& op, Access access, uint32_t begin, uint32_t end) {
  if (access == Access::kDouble)
    return run_in_form<Op, MixedIo<double>, kGeneralForm<Op>>(op, begin, end);
  if (access == Access::kMixed)
    return run_in_form<Op, MixedIo<float>, kGeneralForm<Op>>(op, begin, end);
  visit<float>(op.rows.dtype(0),
               [&]<class T>(T) { run_in_form<Op, UniformIo<T>>(op, begin, end); });
}

template void run_rows(const Norm&, Access, uint32_t, uint32_t);
template void run_rows(const Softmax&, Access, uint32_t, uint32_t);
template void run_rows(const LogProb&, Access, uint32_t, uint32_t);

}  // namespace fused_norm::cpu::CPU_CAPABILITY
