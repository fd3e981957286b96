"""The planners' decisions: for each, the plans to choose among and the shapes where it changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch

from fused_norm.benchmarks.jobs import Job

Request = dict[str, int | str]  # fields of the planners' requests, in csrc/*/plan
Kind = tuple[str, tuple[str, ...]]  # an operator and its options

NORMS: list[Kind] = [("skip_rms_norm", ("sum",)), ("layer_norm", ())]
SOFTMAXES: list[Kind] = [("softmax", ()), ("softmax", ("mask",))]
SERVING: list[Kind] = [("layer_norm", ("int8",)), ("rms_norm", ("gate",))]
ALL = NORMS + SOFTMAXES[:1] + SERVING[:1]
DTYPES = (torch.bfloat16, torch.float32)
POWERS = [4**n for n in range(11)]
LARGE = 1 << 25  # elements


@dataclass
class Decision:
    functions: str  # that hold its fitted numbers
    alternatives: list[Request]
    series: list[list[Job]]  # each grows along one dimension


def each(**values: Sequence[int | str]) -> list[Request]:
    """Every combination."""
    return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]


def along_rows(kinds: list[Kind], widths: list[int], layout: str = "dense") -> list[list[Job]]:
    return [
        [Job(name, (n, width), dtype, options, layout) for n in POWERS if n * width <= 2 * LARGE]
        for (name, options), width, dtype in product(kinds, widths, DTYPES)
    ]


def along_width(kinds: list[Kind], widths: list[int], layout: str = "dense") -> list[list[Job]]:
    return [
        [Job(name, (LARGE // width, width), dtype, options, layout) for width in widths]
        for (name, options), dtype in product(kinds, DTYPES)
    ]


def along_m(
    operator: str,
    ns: list[int],
    ks: list[int],
    options: tuple[str, ...] = (),
    batch: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    rows: list[int] = POWERS[:8],
) -> list[list[Job]]:
    front = (batch,) if operator == "gemm_softmax" else ()
    return [
        [Job(operator, (*front, m, n, k), dtype, options) for m in rows if batch * m * n < 1 << 29]
        for n, k in product(ns, ks)
    ]


ALIGNED = [32, 64, 128, 200, 320, 512, 768, 1160, 2048, 4096, 8192]
ODD = [13, 37, 63, 127, 173, 257, 509, 769, 1021, 2051, 4099]
WIDE = [8192, 16384, 32768, 50257, 65536, 131072, 152064, 262144]
FEW = [1, 4, 16, 32, 64, 128, 256, 512]
ACROSS = each(across=[0, 8, 16, 32, 64]) + each(transposes=[True])

DECISIONS = [
    Decision(
        "row_plan.cpp: choose_vectors, fewest_vectors, vectors_by_waves, keeps_up, "
        "throughput_vectors",
        each(vectors=[1, 2, 3, 4, 8]),
        along_rows(ALL, [128, 768, 4096])
        + along_width(ALL, ALIGNED + WIDE)
        + along_width(ALL, ODD),
    ),
    Decision(
        "row_plan.cpp: spreading_cluster, packing_cluster",
        each(cluster=[1, 2, 4, 6, 8, 12, 16]),
        along_rows(ALL, [8192, 32000]) + along_width(ALL, WIDE),
    ),
    Decision(
        "row_plan.cpp: choose_prefetch, starves_fast_memory",
        each(prefetch_rows=[-1, 0, 64, 512, 4096]),
        along_rows(ALL, [768, 4097]) + along_width(ALL, ALIGNED[5:] + WIDE[2:4]),
    ),
    Decision(
        "row_plan.cpp: are_few_or_narrow, stage",
        each(access=["elements", "mixed"]) + each(access=["shifted"], staged=[False, True]),
        along_rows(ALL, [111, 1001]) + along_width(NORMS + SOFTMAXES + SERVING, ODD),
    ),
    Decision(
        "across_plan.cpp",
        ACROSS,
        along_rows(NORMS, [128, 1001, 4096, 50000], "transposed")
        + along_rows([("softmax", ("dim0",))], [128, 4096, 50000])
        + along_rows([("softmax", ("dim0",))], [128, 4096, 50000], "transposed"),
    ),
    Decision(
        "gemm_plan.cpp: choose_kind and its estimates",
        each(kind=["workspace", "single_pass", "recompute", "rescale", "reduce"]),
        along_m("gemm_softmax", [64, 139, 1000, 4096, 50257], [768, 4096])
        + along_m("gemm_softmax", [512, 2048, 4096], [64, 128, 256], batch=16)
        + along_m("linear_log_prob", [769, 32000], [128, 4096]),
    ),
    Decision(
        "gemm_plan.cpp: shape_single_pass, best_deep_shape",
        each(kind=["single_pass"], tile=[64, 128, 256], groups=[1, 2]),
        along_m("gemm_softmax", [128, 577, 1024], [64, 128, 1024], batch=16),
    ),
    Decision(
        "gemm_plan.cpp: choose_recompute_groups, divide_shared_memory",
        each(kind=["recompute"], groups=[1, 2, 3, 4]) + each(stages=[2, 4], buffers=[1, 2]),
        along_m("gemm_softmax", [3000, 4096], [64, 256], batch=16, rows=[512, 1024, 4096]),
    ),
    Decision(
        "gemm_plan.cpp: choose_slices, shape_slices",
        each(slices=[4, 16, 33, 66, 132, 264]) + each(band=[2, 16, 64]) + each(m_blocks=[1, 2]),
        along_m("linear_log_prob", [32000, 128256], [1024, 4096]),
    ),
    Decision(
        "direct_plan.cpp",
        each(kind=["workspace"], direct=[False])
        + each(kind=["workspace"], direct=[True], fragments=[1, 2]),
        along_m("gemm_softmax", [16, 139, 1000, 4096], [768, 4096], rows=FEW)
        + along_m("gemm_softmax", [139, 1000], [768, 4096], dtype=torch.float32, rows=FEW[:5])
        + along_m("gemm_softmax", [512, 4096], [128], batch=32, rows=FEW[:2]),
    ),
    Decision(
        "linear_plan.cpp",
        each(kind=["workspace"]) + each(kind=["linear"], tile=[128, 256]),
        along_m("linear_skip", [1024, 4096], [1024, 4096], rows=POWERS[4:8])
        + along_m("rms_norm_linear", [3072, 14336], [1024, 4096], ("swiglu",), rows=POWERS[4:8])
        + along_m("layer_norm_linear", [3072], [768], ("bias", "gelu"), rows=POWERS[4:8]),
    ),
]
