"""Other libraries' norms, for the jobs that they can do."""

from functools import partial

import torch

from fused_norm.benchmarks.jobs import Contender, Job, optional

EPS = 1e-5
STATIC_SCALE = 0.05
MAX_FLASHINFER_WIDTH = 57000  # its row must fit shared memory


def peers(job: Job, device: torch.device) -> dict[str, Contender]:
    if not job.operator.startswith("skip"):
        return _without_skip(job) if device.type == "cuda" and not job.eager else {}
    if job.layout not in ("dense", "offset"):
        return {}
    if device.type == "cpu":
        return {} if job.options else _onnxruntime(job)
    if job.eager:
        return {}
    if set(job.options) == {"sum", "fp8", "static"} and "rms" in job.operator:
        return _quantizing(job, device)
    return {} if set(job.options) - {"sum"} else _on_gpu(job)


def _without_skip(job: Job) -> dict[str, Contender]:
    others = set(job.options) - {"float32_weight"}
    if job.layout != "dense" or not (quack := optional("quack.rmsnorm")):
        return {}
    if "rms" in job.operator and others <= {"gemma"}:
        return {
            "QuACK": lambda input, weight: quack.rmsnorm_fwd(
                input, weight, eps=EPS, weight_offset=float(job.has("gemma"))
            )
        }
    # Its LayerNorm takes only float32 parameters.
    if not others and (job.has("float32_weight") or job.dtype == torch.float32):
        return {"QuACK": lambda input, weight, bias: quack.layernorm_fwd(input, weight, bias, EPS)}
    return {}


def _quantizing(job: Job, device: torch.device) -> dict[str, Contender]:
    if job.layout != "dense" or job.shape[1] >= MAX_FLASHINFER_WIDTH:
        return {}
    if not (flashinfer := optional("flashinfer.norm")):
        return {}
    new = partial(torch.empty, job.shape, dtype=torch.float8_e4m3fn, device=device)
    return {
        "FlashInfer": lambda input, skip, weight: flashinfer.fused_add_rmsnorm_quant(
            new(), input, skip, weight, STATIC_SCALE, EPS, True
        )
    }


def _on_gpu(job: Job) -> dict[str, Contender]:
    peers: dict[str, Contender] = {}
    if "layer" in job.operator:
        if layer := optional("liger_kernel.ops.layer_norm"):
            peers["Liger"] = lambda input, skip, weight, bias: layer.layer_norm_forward(
                input + skip, weight, bias, EPS
            )
        return peers
    if liger := optional("liger_kernel.ops.fused_add_rms_norm"):
        peers["Liger"] = lambda input, skip, weight: liger.fused_add_rms_norm_forward(
            input, skip, weight, EPS, 0, "llama"
        )
    aligned = job.layout == "dense"
    if aligned and (quack := optional("quack.rmsnorm")):
        peers["QuACK"] = lambda input, skip, weight: quack.rmsnorm_fwd(
            input, weight, residual=skip, eps=EPS
        )
    # Last, since it works in place. It needs aligned pointers.
    if (
        aligned
        and job.shape[1] < MAX_FLASHINFER_WIDTH
        and (flashinfer := optional("flashinfer.norm"))
    ):
        peers["FlashInfer"] = lambda input, skip, weight: flashinfer.fused_add_rmsnorm(
            input, skip, weight, EPS, True
        )
    return peers


def _onnxruntime(job: Job) -> dict[str, Contender]:
    onnx, runtime = optional("onnx"), optional("onnxruntime")
    if not onnx or not runtime or job.dtype not in (torch.float16, torch.float32):
        return {}
    centered = "layer" in job.operator
    names = ["input", "skip", "weight"] + (["bias"] if centered else [])
    operator = "SkipLayerNormalization" if centered else "SkipSimplifiedLayerNormalization"
    element = onnx.TensorProto.FLOAT if job.dtype == torch.float32 else onnx.TensorProto.FLOAT16
    values = [onnx.helper.make_tensor_value_info(name, element, None) for name in [*names, "y"]]
    node = onnx.helper.make_node(operator, names, ["y"], domain="com.microsoft", epsilon=EPS)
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
        "ONNX Runtime": lambda **inputs: session.run(
            None, {k: t.numpy() for k, t in inputs.items()}
        )
    }
