"""Runs every CUDA kernel on tensors that fill their allocations exactly, for compute-sanitizer.

    export PYTORCH_NO_CUDA_MEMORY_CACHING=1
    compute-sanitizer --tool memcheck --kernel-name kns=fused_norm python tests/sanitize.py

Likewise with `--tool racecheck`.
"""

import torch
from support import forced_gemm_plan, forced_plan, operands
from test_gemm_softmax import PLANS, factors
from test_plans import TIERS

import fused_norm


def run_row_kernels(dtype, width):
    x, s, w, b = operands((3, width), dtype, "cuda").values()
    x[1] += 100
    fused_norm.skip_layer_norm(x, s, w, b, return_sum=True)
    fused_norm.skip_rms_norm_(x, s, w, input_bias=b, return_stats=True)
    fused_norm.softmax(x, mask=s > 0)
    fused_norm.log_softmax(x, bias=w, mask=b > 0, is_causal=True)


def main():
    for dtype in (torch.bfloat16, torch.float32):
        for plan, widths in TIERS:
            with forced_plan(**plan):
                for width in (widths[0], widths[-1]):
                    run_row_kernels(dtype, width if plan.get("access") == "aligned" else width - 3)
    run_row_kernels(torch.float64, 5001)
    fused_norm.softmax(torch.randn(2, 140001, device="cuda"))
    fused_norm.softmax(torch.randn(200, 9001, device="cuda"), 0)

    for plan, shapes in PLANS:
        for m, n, k in shapes:
            a, b = factors(m, n, k, torch.bfloat16, "cuda", (2,))
            bias = torch.randn(m, n, device="cuda")
            with forced_gemm_plan("cuda", **plan):
                fused_norm.gemm_softmax(a, b, return_stats=True)
                fused_norm.gemm_softmax(a, b, bias=bias, mask=bias > 0, out_dtype=torch.float32)

    x, head = factors(300, 1001, 136, torch.bfloat16, "cuda")
    target = torch.randint(1001, (300,), device="cuda")
    target[0] = -100
    for kind in ("sweep", "workspace"):
        with forced_gemm_plan("cuda", kind=kind):
            fused_norm.linear_log_prob(x, head.T, target, head[0], return_entropy=True)
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
