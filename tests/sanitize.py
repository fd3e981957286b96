"""Runs every CUDA kernel on tensors that fill their allocations exactly, for compute-sanitizer.

    export PYTORCH_NO_CUDA_MEMORY_CACHING=1
    compute-sanitizer --tool memcheck --kernel-name kns=fused_norm python tests/sanitize.py

Likewise with `--tool racecheck`, but without `--kernel-name`: with a filter, even one that selects
no kernel, racecheck 13.0 stops in "linears" with an internal error. Arguments choose among PARTS.
"""

import sys

import torch
from support import forced_direct_gemm, forced_gemm_plan, forced_plan, operands
from test_decode import ATTENTIONS, attention_arguments, conv1d
from test_gemm_softmax import PLANS, factors
from test_linear import PING_PONG, layers
from test_linear import PLANS as LINEAR_PLANS
from test_plans import TIERS

import fused_norm
from fused_norm import Quantize


def run_row_kernels(dtype, width, plan, rows=3):
    with forced_plan(**plan):
        call_row_operators(dtype, width, plan, rows)


def call_row_operators(dtype, width, plan, rows):
    x, s, w, b = operands((rows, width), dtype, "cuda").values()
    x[1] += 100
    fused_norm.skip_layer_norm(x, s, w, b, return_sum=True)
    fused_norm.skip_rms_norm_(x, s, w, input_bias=b, return_stats=True)
    fused_norm.log_softmax(x, bias=w, mask=b > 0, is_causal=True)
    fused_norm.skip_rms_norm_(x, s, w)
    fused_norm.softmax(x, mask=s > 0)
    if plan.get("access") in ("aligned", "elements"):
        fused_norm.layer_norm(x, width, w.float(), b.float())
    if plan.get("access") == "shifted" and plan["vectors"] != 4:
        return
    if plan.keys() >= {"across", "streaming"}:
        return
    fused_norm.skip_layer_norm(x, s, w, b, input_scale=w, gate=s, gate_first=True)
    fused_norm.skip_rms_norm(x, s, w, quantize=Quantize(torch.float8_e4m3fn))
    fused_norm.rms_norm(x, width, gate=s, quantize=Quantize(torch.int8, x[:, :1].float()))
    if (whole := width // 128 * 128) and "across" not in plan:
        grouped = Quantize(torch.int8, group_size=128)
        fused_norm.rms_norm(x[:, :whole].clone(), whole, quantize=grouped)


def rows(in_clusters):
    for plan, widths in TIERS:
        if (plan.get("cluster", 1) > 1) != in_clusters:
            continue
        # Whole clusters of full blocks would take racecheck minutes.
        width = min(widths[-1], 5000)
        width -= 0 if plan.get("access") == "aligned" else 3
        run_row_kernels(torch.bfloat16, width, plan)
        print(plan, flush=True)


def unusual_rows():
    staged = {"staged": True, "access": "shifted", "vectors": 4}
    run_row_kernels(torch.bfloat16, 111, staged, rows=37)
    run_row_kernels(torch.float32, 101, staged, rows=37)
    for vectors in (2, 3):
        run_row_kernels(torch.float16, 45, staged | {"vectors": vectors}, rows=37)
    for dtype, width in [(torch.bfloat16, 201), (torch.float32, 77)]:
        x = torch.randn(37, width, device="cuda").to(dtype)
        with forced_plan(access="shifted", staged=True):
            fused_norm.skip_rms_norm(x, x, gate=x, return_sum=True, quantize=Quantize(torch.int8))
        with forced_plan(transposes=True):
            fused_norm.skip_layer_norm(x.T, x.T, return_sum=True)
            fused_norm.softmax(x, 0)
    for width in (5000, 5001):
        with forced_plan(access="aligned", vectors=8, cluster=2):
            fused_norm.softmax(torch.randn(2, width, device="cuda").half())
    for width in (1, 30, 1001, 4097):
        run_row_kernels(torch.float32, width, {})
    run_row_kernels(torch.float64, 1001, {})
    with forced_plan(access="shifted", vectors=8, cluster=2):
        fused_norm.softmax(torch.randn(2, 5001, device="cuda"))
    fused_norm.softmax(torch.randn(200, 2001, device="cuda"), 0, softcap=5.0)
    for width, interleaved in [(128, False), (66, True), (9002, False)]:
        x = torch.randn(37, width, device="cuda").bfloat16()
        tables = [torch.randn(37, width // 2, device="cuda") for _ in range(2)]
        fused_norm.rms_norm(x, width, rotary=fused_norm.Rotary(*tables, interleaved))


def products():
    for plan, shapes in PLANS:
        m, n, k = shapes[-1]
        a, b = factors(m, n, k, torch.bfloat16, "cuda")
        bias = torch.randn(m, n, device="cuda")
        with forced_gemm_plan("cuda", **plan):
            fused_norm.gemm_softmax(a, b, return_stats=True)
            dtype = torch.float16 if plan["kind"] == "rescale" else torch.float32
            fused_norm.gemm_softmax(a, b, bias=bias, mask=bias > 0, out_dtype=dtype)
            fused_norm.gemm_softmax(a, b, softcap=5.0)
        print(plan, flush=True)


def direct_gemms():
    for dtype, fragments, splits in [
        (torch.bfloat16, 1, 1),
        (torch.float16, 2, 3),
        (torch.float32, 2, 5),
    ]:
        a, b = (torch.randn(2, rows, 328, device="cuda").to(dtype) for rows in (19, 43))
        with forced_direct_gemm(fragments=fragments, splits=splits):
            fused_norm.gemm_softmax(a, b.mT)


def log_probs():
    x, head = factors(200, 601, 136, torch.bfloat16, "cuda")
    target = torch.randint(601, (200,), device="cuda")
    target[0] = -100
    for kind in ("workspace", "reduce"):
        with forced_gemm_plan("cuda", kind=kind):
            fused_norm.linear_log_prob(x, head.T, target, head[0], return_entropy=True)
    options = {"softcap": 5.0, "temperature": torch.rand(200, device="cuda") + 0.5}
    for plan in ({"kind": "workspace"}, {"kind": "reduce"}, {"kind": "reduce", "slices": 1}):
        with forced_gemm_plan("cuda", **plan):
            fused_norm.linear_log_prob(x, head.T, target, **options)
            fused_norm.linear_top_k(x, head.T, 5, head[0], **options)
            fused_norm.linear_sample(x, head.T, **options)
            fused_norm.linear_sample(x[:9] * 0, head.T, top_k=64)  # ties fill the lists
    with forced_gemm_plan("cuda", kind="reduce"):
        few = torch.cat([target, target * 0 - 100])
        fused_norm.linear_log_prob(x.repeat(2, 1), head.T, few)
    with forced_gemm_plan("cuda", kind="reduce", slices=1):  # long enough for ping-pong
        fused_norm.linear_log_prob(x, head.T.repeat(11, 1), target)


def linears():
    for plan in LINEAR_PLANS[1:]:
        x, skip, (weight, *others), (bias, *_) = layers(
            300, 128, [320, 72, 72], torch.bfloat16, "cuda"
        )
        with forced_gemm_plan("cuda", **plan):
            total = fused_norm.linear_skip(x, weight, skip, bias)
            _, _, weights, biases = layers(1, 320, [72, 72], torch.bfloat16, "cuda")
            fused_norm.rms_norm_linear(total, bias, weights, activation="silu", gated=True)
            fused_norm.layer_norm_linear(total, bias, bias, weights, biases)
            fused_norm.linear(x, (weight, *others), activation="gelu")
            norm = {"norm": "layer", "norm_weight": bias, "norm_bias": bias, "return_sum": True}
            fused_norm.linear_skip(x, weight.T.contiguous().T, skip, bias, **norm)
            turn_heads(x, weight)
    for plan in PING_PONG:
        with forced_gemm_plan("cuda", **plan):
            fused_norm.linear(x, (weight,) * 2, (bias,) * 2, activation="silu", gated=True)
            fused_norm.linear(x.repeat(32, 1), (weight, *others), activation="gelu")
    with forced_gemm_plan("cuda", kind="workspace"):
        turn_heads(x, weight)


def turn_heads(x, weight):
    for dtype, interleaved in [(x.dtype, False), (torch.float32, True)]:
        cos, sin, norm = (torch.randn(size).to(x.device, dtype) for size in [(300, 32)] * 2 + [64])
        heads = {"rotary": fused_norm.Rotary(cos, sin, interleaved), "head_size": 64}
        fused_norm.linear(x, [weight] * 3, head_norm_weight=(norm, norm, None), **heads)


def decoding():
    for m, k, n in [
        (1, 72, 24),
        (3, 1032, 1096),
        (16, 2056, 8),
        (20, 72, 18000),
        (64, 264, 40),
        (40, 520, 5000),
    ]:
        x, skip, weights, biases = layers(m, k, [n, n], torch.bfloat16, "cuda")
        fused_norm.layer_norm_linear(x, x[0].clone(), x[0].clone(), weights, biases, gated=True)
        fused_norm.linear(x, weights[0][1:].clone())
        torch.ops.fused_norm.linear_skip(x, conv1d(weights[0]), skip, biases[0], True)
    for sizes in ATTENTIONS[:6]:
        torch.ops.fused_norm.cached_attention(**attention_arguments("cuda", torch.bfloat16, *sizes))


PARTS = {
    "decoding": decoding,
    "linears": linears,
    "blocks": lambda: rows(in_clusters=False),
    "clusters": lambda: rows(in_clusters=True),
    "unusual": unusual_rows,
    "products": products,
    "direct": direct_gemms,
    "log_probs": log_probs,
}


if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
        torch.cuda.synchronize()
