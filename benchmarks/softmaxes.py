"""Cases for softmax, gemm_softmax and linear_log_prob."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

import fused_norm
from benchmarks.harness import Case, Contender, Inputs, compiled, optional
from fused_norm import reference

DTYPE = torch.bfloat16
LARGE_BYTES = 128 << 20
SCALE = 0.125
CHECKED = slice(-32, None)  # rows


def peers_for(eager: Contender, device: torch.device) -> dict[str, Contender]:
    return {"eager": eager} | ({"compile": compiled(eager)} if device.type == "cuda" else {})


def masked_softmax(x: Tensor, mask: Tensor) -> Tensor:
    return torch.softmax((x * SCALE).masked_fill(~mask, -torch.inf), -1)


def softmax_case(
    group: str,
    device: torch.device,
    rows: int,
    width: int,
    masked: bool = False,
    dtype: torch.dtype = DTYPE,
) -> Case:
    """The mask is a padding mask: one row of it for each of 4 sequences."""
    shape = (4, rows // 4, width) if masked else (1, rows, width)

    def make_inputs() -> Inputs:
        x = torch.randn(shape, dtype=dtype, device=device)
        return (x, torch.rand(4, 1, width, device=device) < 0.9) if masked else (x,)

    def error(_: str, output: Tensor, inputs: Inputs) -> float:
        scale, mask = (SCALE, inputs[1]) if masked else (1.0, None)
        return reference.softmax(inputs[0][:, CHECKED], scale=scale, mask=mask).result.error(
            output[:, CHECKED]
        )

    peers = peers_for(masked_softmax if masked else lambda x: torch.softmax(x, -1), device)
    if device.type == "cuda" and not masked:
        if liger := optional("liger_kernel.ops.softmax"):
            peers["Liger"] = liger._softmax_forward
        if quack := optional("quack.softmax"):
            peers["QuACK"] = lambda x: quack.softmax_fwd(x[0])
    ours = (
        (lambda x, mask: fused_norm.softmax(x, scale=SCALE, mask=mask))
        if masked
        else fused_norm.softmax
    )
    label = f"softmax {str(dtype)[6:]} {rows}x{width}{' masked' if masked else ''}"
    moved = 2 * torch.Size(shape).numel() * dtype.itemsize
    return Case(group, label, device, make_inputs, moved, {"ours": ours}, peers, error)


def factors(shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> Inputs:
    """a, and b stored as keys and weights are: [N, K]."""
    batch, m, n, k = shape
    new = partial(torch.randn, dtype=dtype, device=device)
    return new(batch, m, k).squeeze(0), (new(batch, n, k) * k**-0.5).squeeze(0).mT


def eager_gemm_softmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.softmax(a @ b, -1)


def gemm_case(
    group: str, device: torch.device, shape: tuple[int, int, int, int], dtype: torch.dtype = DTYPE
) -> Case:
    def error(_: str, output: Tensor, inputs: Inputs) -> float:
        a, b = (t[-1] if t.dim() == 3 else t for t in inputs)
        return reference.gemm_softmax(a[CHECKED], b).result.error(
            output.flatten(0, -2)[-len(a[CHECKED]) :]
        )

    batch, m, n, k = shape
    return Case(
        group,
        f"gemm {str(dtype)[6:]} {'x'.join(map(str, shape))}",
        device,
        partial(factors, shape, dtype, device),
        batch * (m * k + n * k + m * n) * dtype.itemsize,
        {"ours": fused_norm.gemm_softmax},
        peers_for(eager_gemm_softmax, device),
        error,
        ceiling=torch.matmul,
    )


def eager_log_prob(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return (x @ weight.T).log_softmax(-1, dtype=torch.float32).gather(-1, target[:, None])


def log_prob_case(
    group: str,
    device: torch.device,
    tokens: int,
    vocabulary: int,
    hidden: int,
    dtype: torch.dtype = DTYPE,
) -> Case:
    def make_inputs() -> Inputs:
        x, head = factors((1, tokens, vocabulary, hidden), dtype, device)
        return x, head.T, torch.randint(vocabulary, (tokens,), device=device)

    def error(_: str, output: Tensor, inputs: Inputs) -> float:
        x, weight, target = inputs
        return reference.linear_log_prob(x[CHECKED], weight, target[CHECKED])[0].error(
            output[CHECKED]
        )

    return Case(
        group,
        f"log_prob {str(dtype)[6:]} {tokens}x{vocabulary}x{hidden}",
        device,
        make_inputs,
        (tokens + vocabulary) * hidden * dtype.itemsize,
        {"ours": fused_norm.linear_log_prob},
        peers_for(eager_log_prob, device),
        error,
        ceiling=lambda x, weight, _: x @ weight.T,
    )


# Batch, M, N, K.
GEMM_SHAPES = {
    "GEMM, K ≤ 128, N 512 to 1024": [
        (96, 512, 512, 64),
        (64, 577, 577, 64),
        (48, 1024, 1024, 128),
        (32, 768, 768, 80),
    ],
    "GEMM, K ≤ 128, N from 2048": [
        (32, 2048, 2048, 128),
        (8, 4096, 4096, 128),
        (12, 3000, 3000, 64),
    ],
    "GEMM, rows on chip": [
        (384, 128, 128, 64),
        (1, 16384, 64, 4096),
        (1, 16384, 256, 7168),
        (1, 32, 128, 4096),
        (1, 2048, 160, 5120),
        (1, 8192, 1000, 768),
        (1, 256, 1000, 1024),
    ],
    "GEMM, other": [
        (1, 4096, 4096, 4096),
        (1, 4096, 128256, 4096),
        (1, 8, 128256, 4096),
        (1, 1024, 50257, 768),
        (16, 2048, 2048, 256),
    ],
}


def cases(device: torch.device) -> Iterator[Case]:
    if device.type == "cpu":
        for dtype in (DTYPE, torch.float32):
            for masked, (rows, width) in product(
                (False, True), [(8192, 64), (2048, 512), (8, 50257)]
            ):
                yield softmax_case(
                    f"softmax{', masked' if masked else ''}, CPU",
                    device,
                    rows,
                    width,
                    masked,
                    dtype,
                )
            for shape in [(12, 512, 512, 64), (1, 512, 1000, 768)]:
                yield gemm_case("GEMM, CPU", device, shape, dtype)
            yield log_prob_case("linear_log_prob, CPU", device, 128, 50257, 768, dtype)
        return
    for masked in (False, True):
        for width in (
            32,
            128,
            200,
            512,
            1160,
            2048,
            8192,
            32768,
            131072,
            262144,
            197,
            1001,
            4097,
            50257,
        ):
            group = "softmax, large" if width % 8 == 0 else "softmax, large, odd"
            yield softmax_case(group, device, -(-LARGE_BYTES // (16 * width)) * 4, width, masked)
    for rows, width in [(1, 131072), (8, 32000), (32, 152064), (64, 50257)]:
        yield softmax_case("softmax, few rows of a vocabulary", device, rows, width)
    for group, shapes in GEMM_SHAPES.items():
        for shape in shapes:
            yield gemm_case(group, device, shape)
    for sizes in [(4096, 128256, 4096), (1000, 50257, 768), (16, 151936, 1024)]:
        yield log_prob_case("linear_log_prob", device, *sizes)
