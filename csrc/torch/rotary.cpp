#include "torch/rotary.h"

#include "rows/ops/rotate.h"
#include "torch/execute.h"

namespace fused_norm {

void Rotary::check(const Checks& checks, c10::SymIntArrayRef rows, const c10::SymInt& width) const {
  if (!cos.defined() && !sin.defined()) return;
  for (const Argument& table : {Argument{"rotary.cos", cos}, Argument{"rotary.sin", sin}}) {
    checks.present(table);
    checks.floating(table);
  }
  if (cos.dim() == 0 || !(cos.sym_size(-1) * 2).sym_le(width).expect_true(__FILE__, __LINE__)) {
    checks.fail("rotary.cos has shape ", cos.sym_sizes(),
                "; it must be [..., turned / 2], with one ",
                "value for each pair that turns in a head of ", width, " columns");
  }
  checks.shape({"rotary.sin", sin}, cos.sym_sizes(), "the shape of rotary.cos");
  c10::SmallVector<c10::SymInt, 6> shape(rows);
  shape.push_back(cos.sym_size(-1));
  checks.broadcasts({"rotary.cos", cos}, shape, "one table for each row");
}

void Rotary::turn(const at::Tensor& heads) const {
  const int64_t pairs = cos.size(-1);
  if (heads.numel() == 0 || pairs == 0) return;
  const auto side = [&](int64_t index) {
    return interleaved ? heads.slice(-1, index, 2 * pairs, 2)
                       : heads.narrow(-1, index * pairs, pairs);
  };
  const std::array sides{side(0), side(1)};
  Operands operands;
  operands[Rotate::kFirst] = operands[Rotate::kResult] = view_of(sides[0]);
  operands[Rotate::kSecond] = operands[Rotate::kSecondResult] = view_of(sides[1]);
  operands[Rotate::kCos] = view_of(cos);
  operands[Rotate::kSin] = view_of(sin);
  Rotate op;
  execute(op, operands[Rotate::kFirst].sizes, operands, heads.device());
}

}  // namespace fused_norm
