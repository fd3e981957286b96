// What the epilogues that make a softmax of the GEMM's rows share.
#pragma once

#include "gemm/epilogue/logits.cuh"
#include "gemm/sm90/kernel.cuh"

namespace fused_norm::cuda {

// A batch of matrices, each of which runs along either of its dimensions.
class BatchedOperands {
 public:
  FN_KERNEL BatchedOperands(const SoftmaxArguments& arguments, const Task& task)
      : arguments_(arguments), matrix_(arguments.gemm.batch.locate(task.matrix)) {}

  static FN_KERNEL void prefetch_maps(const SoftmaxArguments& arguments) {
    ptx::prefetch_tensor_map(arguments.maps[Gemm::kA]);
    ptx::prefetch_tensor_map(arguments.maps[Gemm::kB]);
    if (arguments.gemm.has_aligned_result())
      ptx::prefetch_tensor_map(arguments.maps[Gemm::kResult]);
  }

  FN_KERNEL Box a(int row, int k_box) const { return box(Gemm::kA, row, k_box); }
  FN_KERNEL Box b(int first, int index, int k_box) const {
    return box(Gemm::kB, first + index * kBox, k_box);
  }
  static FN_KERNEL void prefetch(int) {}

 private:
  FN_KERNEL Box box(int slot, int first, int k_box) const {
    const Gemm& gemm = arguments_.gemm;
    const bool k_major = gemm.k_major(slot);
    Box box{&arguments_.maps[slot],
            {k_major ? k_box * kBox : first, k_major ? first : k_box * kBox}};
#pragma unroll
    for (int d = 0; d < kMaxRank; ++d)
      box.at[2 + d] = gemm.batch.operand[slot].step[d] == 0 ? 0 : matrix_.at[d];
    return box;
  }

  const SoftmaxArguments& arguments_;
  Position matrix_;
};

template <int kColumns, Extras kExtras>
class SoftmaxEpilogue : public EpilogueDefaults {
 public:
  using Arguments = SoftmaxArguments;
  using Operands = BatchedOperands;
  static constexpr int kTile = kColumns;

  FN_KERNEL SoftmaxEpilogue(const Arguments& arguments, std::byte* shared, int warp)
      : gemm_(arguments.gemm),
        logits_(arguments),
        store_(arguments.plan, arguments.gemm.k, shared, warp),
        warp_(warp) {}

  FN_KERNEL void begin(const Task& task) { logits_.place(task, warp_); }

  template <class Ring>
  FN_KERNEL void multiply(Ring& mainloop) {
    mainloop.multiply(logits_.values, {gemm_.batch.dtype(Gemm::kA) == DType::kBFloat16,
                                       gemm_.k_major(Gemm::kA), gemm_.k_major(Gemm::kB)});
  }

  FN_KERNEL void close() const { store_.close(); }

 protected:
  const Gemm& gemm_;
  Logits<kTile, kExtras> logits_;
  EpilogueStore store_;
  int warp_;
};

}  // namespace fused_norm::cuda
