"""The fixed jobs behind docs/performance.md."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch

from fused_norm.benchmarks import heads
from fused_norm.benchmarks.jobs import Job

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SKIP_NORMS = ["skip_layer_norm", "skip_rms_norm"]
LARGE_NORM_BYTES = 256 << 20
LARGE_SOFTMAX_BYTES = 128 << 20
# Operator, width, options.
SERVING = [
    ("skip_rms_norm", 4096, ("sum", "fp8", "static")),
    ("skip_rms_norm", 4096, ("sum", "fp8")),
    ("skip_rms_norm", 7168, ("sum", "fp8", "groups")),
    ("layer_norm", 768, ("int8",)),
    ("rms_norm", 128, ("heads",)),
    ("skip_layer_norm", 3072, ("sum", "adaln")),
    ("rms_norm", 128, ("gate",)),
    ("rms_norm", 5120, ("gate_first",)),
]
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


def jobs(device: torch.device) -> Iterator[Job]:
    if device.type == "cpu":
        yield from _on_cpu()
    else:
        yield from _norms()
        yield from _softmaxes()
    counts = (1, 32, 2048) if device.type == "cpu" else (1, 32, 2048, 65536)
    for (operator, width, options), rows in product(SERVING, counts):
        rows *= 32 if width == 128 else 1  # heads
        yield Job(operator, (rows, width), options=options, group="serving")
    yield from _transformer_parts(device)


def _transformer_parts(device: torch.device) -> Iterator[Job]:
    """The heads, the linear layers, RoPE and the soft cap."""
    on_cpu = device.type == "cpu"
    many, dtype = (256, torch.float32) if on_cpu else (4096, torch.bfloat16)
    new = partial(Job, dtype=dtype)
    sizes = [(50257, 768)] if on_cpu else [(32000, 4096), (151936, 1024), (262144, 2304)]
    for (vocabulary, hidden), tokens in product(sizes, (1, 16, many)):
        for operator, known in heads.OPTIONS.items():
            for options in [(), ("softcap", "temperature"), known[-1:]]:
                yield new(operator, (tokens, vocabulary, hidden), options=options, group="heads")
    for rows in (1, 16, many):
        layer = partial(new, group="linear layers")
        yield layer("rms_norm_linear", (rows, 3072, 1024), options=("swiglu",))
        yield layer("layer_norm_linear", (rows, 3072, 768), options=("bias", "gelu"))
        yield layer("linear_skip", (rows, 1024, 3072))
        yield Job("rms_norm", (rows * 32, 128), options=("heads", "rotary"), group="QK-norm + RoPE")
        yield Job("softmax", (rows * 8, 2048), options=("softcap", "mask"), group="softmax, capped")


def _on_cpu() -> Iterator[Job]:
    shapes = [(128, 768), (512, 1001), (2048, 1024), (8192, 4096)]
    for dtype, operator, shape in product(DTYPES, SKIP_NORMS, shapes):
        yield Job(operator, shape, dtype, group="norm")
    for dtype in DTYPES[::2]:
        for shape in [(8192, 64), (2048, 512), (8, 50257)]:
            yield Job("softmax", shape, dtype)
            yield Job("softmax", shape, dtype, ("mask",), group="softmax, masked")
        for sizes in [
            (12, 512, 512, 64),
            (96, 128, 128, 64),
            (1, 512, 1000, 768),
            (1, 8, 32000, 2048),
        ]:
            yield Job("gemm_softmax", sizes, dtype)
        yield Job("linear_log_prob", (128, 50257, 768), dtype)


def _norms() -> Iterator[Job]:
    for dtype, operator in product(DTYPES, SKIP_NORMS):
        new = partial(Job, operator, dtype=dtype, options=("sum",))
        elements = LARGE_NORM_BYTES // (4 * dtype.itemsize)
        for width in (32, 200, 768, 2880, 4096, 16384, 65536, 131072):
            yield new((-(-elements // width), width), group="norm, large")
        for width in (111, 769, 4097, 50257, 4096):
            layout = "offset" if width == 4096 else "dense"
            shape = (-(-elements // width), width)
            yield new(shape, layout=layout, group="norm, odd or misaligned")
        for shape in product((1, 32), (768, 4096, 8192)):
            yield new(shape, group="norm, 1 to 32 rows")
        for shape in [(128, 768), (128, 8192), (4096, 768), (2048, 4096)]:
            yield new(shape, group="norm, in between")
        yield new((8, 4096), options=(), eager=True, group="norm, eager call")


def _softmaxes() -> Iterator[Job]:
    widths = [32, 128, 200, 512, 1160, 2048, 8192, 32768, 131072, 262144, 197, 1001, 4097, 50257]
    for options, width in product([(), ("mask",)], widths):
        group = "softmax, large" if width % 8 == 0 else "softmax, large, odd"
        rows = -(-LARGE_SOFTMAX_BYTES // (16 * width)) * 4
        yield Job("softmax", (rows, width), options=options, group=group)
    for shape in [(1, 131072), (8, 32000), (32, 152064), (64, 50257)]:
        yield Job("softmax", shape, group="softmax, few rows of a vocabulary")
    for group, shapes in GEMM_SHAPES.items():
        yield from (Job("gemm_softmax", sizes, group=group) for sizes in shapes)
    for sizes in [(4096, 128256, 4096), (1000, 50257, 768), (16, 151936, 1024)]:
        yield Job("linear_log_prob", sizes)
