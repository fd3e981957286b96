"""Fused residual add + norm, softmax and GEMM + softmax for PyTorch inference, on CUDA and CPU."""

import pkgutil
from typing import TYPE_CHECKING, Any

# In a checkout's root this folder hides the installed one, which holds the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

from fused_norm import _composite  # noqa: F401
from fused_norm._dispatch import Quantize, Rotary
from fused_norm._extension import build_info
from fused_norm.heads import linear_log_prob, linear_sample, linear_top_k
from fused_norm.linear_modules import LayerNormLinear, LinearSkip, RMSNormLinear
from fused_norm.linears import layer_norm_linear, linear, linear_skip, rms_norm_linear
from fused_norm.modules import LayerNorm, LinearSoftmax, RMSNorm, SkipLayerNorm, SkipRMSNorm
from fused_norm.norms import (
    layer_norm,
    rms_norm,
    skip_layer_norm,
    skip_layer_norm_,
    skip_rms_norm,
    skip_rms_norm_,
)
from fused_norm.softmaxes import gemm_softmax, log_softmax, softmax

if TYPE_CHECKING:
    from fused_norm.fusion import InductorPass, Report, fuse, fuse_graph, unfuse

__all__ = [
    "InductorPass",
    "LayerNorm",
    "LayerNormLinear",
    "LinearSkip",
    "LinearSoftmax",
    "Quantize",
    "RMSNorm",
    "RMSNormLinear",
    "Report",
    "Rotary",
    "SkipLayerNorm",
    "SkipRMSNorm",
    "build_info",
    "fuse",
    "fuse_graph",
    "gemm_softmax",
    "layer_norm",
    "layer_norm_linear",
    "linear",
    "linear_log_prob",
    "linear_sample",
    "linear_skip",
    "linear_top_k",
    "log_softmax",
    "rms_norm",
    "rms_norm_linear",
    "skip_layer_norm",
    "skip_layer_norm_",
    "skip_rms_norm",
    "skip_rms_norm_",
    "softmax",
    "unfuse",
]


def __getattr__(name: str) -> Any:
    """Fusion imports PyTorch's compiler, which takes seconds, so it waits until it is asked for."""
    if name not in __all__:
        raise AttributeError(f"module 'fused_norm' has no attribute {name!r}")
    from fused_norm import fusion

    return getattr(fusion, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
