"""Cases for the skip norms. On the GPU they return the sum too, as a pre-norm block needs."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_norm
from benchmarks.harness import Case, Contender, Inputs, compiled, optional
from fused_norm import reference

EPS = 1e-5
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
LARGE_BYTES = 256 << 20
CHECKED_ROWS = 64


def ours(centered: bool, strict: bool, return_sum: bool) -> Contender:
    if centered:
        return lambda x, s, w, b: fused_norm.skip_layer_norm(
            x, s, w, b, EPS, strict=strict, return_sum=return_sum
        )
    return lambda x, s, w, b: fused_norm.skip_rms_norm(
        x, s, w, EPS, strict=strict, return_sum=return_sum
    )


def eager_layer_norm(x: Tensor, s: Tensor, w: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    total = x + s
    return F.layer_norm(total, w.shape, w, b, EPS), total


def eager_rms_norm(x: Tensor, s: Tensor, w: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    total = x + s
    return F.rms_norm(total, w.shape, w, EPS), total


def gpu_peers(centered: bool, width: int, aligned: bool) -> dict[str, Contender]:
    peers = {"compile": compiled(eager_layer_norm if centered else eager_rms_norm)}
    if centered:
        if layer := optional("liger_kernel.ops.layer_norm"):
            peers["Liger"] = lambda x, s, w, b: layer.layer_norm_forward(x + s, w, b, EPS)
        return peers
    if liger := optional("liger_kernel.ops.fused_add_rms_norm"):
        peers["Liger"] = lambda x, s, w, b: liger.fused_add_rms_norm_forward(
            x, s, w, EPS, 0, "llama"
        )
    if aligned and (quack := optional("quack.rmsnorm")):
        peers["QuACK"] = lambda x, s, w, b: quack.rmsnorm_fwd(x, w, residual=s, eps=EPS)
    # Last, since it works in place. It needs aligned pointers, and a row that fits shared memory.
    if aligned and width < 57000 and (flashinfer := optional("flashinfer.norm")):
        peers["FlashInfer"] = lambda x, s, w, b: flashinfer.fused_add_rmsnorm(x, s, w, EPS, True)
    return peers


def onnxruntime_peer(centered: bool, dtype: torch.dtype) -> dict[str, Contender]:
    onnx, runtime = optional("onnx"), optional("onnxruntime")
    if not onnx or not runtime or dtype == torch.bfloat16:
        return {}
    names = "xswb" if centered else "xsw"
    operator = "SkipLayerNormalization" if centered else "SkipSimplifiedLayerNormalization"
    element = onnx.TensorProto.FLOAT if dtype == torch.float32 else onnx.TensorProto.FLOAT16
    values = [onnx.helper.make_tensor_value_info(name, element, None) for name in names + "y"]
    node = onnx.helper.make_node(operator, list(names), ["y"], domain="com.microsoft", epsilon=EPS)
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], operator, values[:-1], values[-1:]),
        opset_imports=[onnx.helper.make_opsetid("com.microsoft", 1)],
        ir_version=9,
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Spinning threads would take the cores from whatever is timed next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = runtime.InferenceSession(model.SerializeToString(), options)
    return {
        "ONNX Runtime": lambda *tensors: session.run(
            None, {name: t.numpy() for name, t in zip(names, tensors, strict=False)}
        )
    }


def error(centered: bool, mode: str, output: Any, inputs: Inputs) -> float:
    x, s, w, b = inputs
    rows = torch.linspace(0, len(x) - 1, CHECKED_ROWS, dtype=torch.float64).long().unique()
    expected = reference.norm(
        x[rows],
        s[rows],
        w,
        b if centered else None,
        EPS,
        centered=centered,
        strict=mode == "strict",
    )
    return expected.result.error((output[0] if isinstance(output, tuple) else output)[rows])


def case(
    group: str,
    centered: bool,
    dtype: torch.dtype,
    rows: int,
    width: int,
    device: torch.device,
    offset: int = 0,
    eager: bool = False,
) -> Case:
    def make_inputs() -> Inputs:
        new = partial(torch.randn, dtype=dtype, device=device)
        x, s = (new(rows * width + offset)[offset:].view(rows, width) for _ in range(2))
        return x, s, new(width), new(width)

    return_sum = device.type == "cuda" and not eager
    peers: dict[str, Contender] = {"eager": eager_layer_norm if centered else eager_rms_norm}
    if device.type == "cpu":
        peers |= onnxruntime_peer(centered, dtype)
    elif not eager:
        peers |= gpu_peers(centered, width, aligned=offset == 0)
    label = f"{'layer' if centered else 'rms'} {str(dtype)[6:]} {rows}x{width}"
    return Case(
        group,
        label + (f"+{offset}" if offset else ""),
        device,
        make_inputs,
        (4 if return_sum else 3) * rows * width * dtype.itemsize,
        {mode: ours(centered, mode == "strict", return_sum) for mode in ("default", "strict")},
        peers,
        partial(error, centered),
        eager,
    )


def cases(device: torch.device) -> Iterator[Case]:
    for dtype, centered in product(DTYPES, (True, False)):
        new = partial(case, centered=centered, dtype=dtype, device=device)
        if device.type == "cpu":
            for rows, width in [(128, 768), (512, 1001), (2048, 1024), (8192, 4096)]:
                yield new("norm, CPU", rows=rows, width=width)
            continue
        elements = LARGE_BYTES // (4 * dtype.itemsize)
        for width in (32, 200, 768, 2880, 4096, 16384, 65536, 131072):
            yield new("norm, large", rows=-(-elements // width), width=width)
        for width, offset in [(111, 0), (769, 0), (4097, 0), (50257, 0), (4096, 1)]:
            yield new(
                "norm, odd or misaligned", rows=-(-elements // width), width=width, offset=offset
            )
        for rows, width in product((1, 32), (768, 4096, 8192)):
            yield new("norm, 1 to 32 rows", rows=rows, width=width)
        for rows, width in [(128, 768), (128, 8192), (4096, 768), (2048, 4096)]:
            yield new("norm, in between", rows=rows, width=width)
        yield new("norm, eager call", rows=8, width=4096, eager=True)
