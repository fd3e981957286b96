"""Fused residual add + norm, softmax and GEMM + softmax for PyTorch inference, on CUDA and CPU."""

from typing import TYPE_CHECKING, Any

from fused_norm import _composite  # noqa: F401
from fused_norm._dispatch import Quantize
from fused_norm._extension import build_info
from fused_norm.modules import LayerNorm, LinearSoftmax, RMSNorm, SkipLayerNorm, SkipRMSNorm
from fused_norm.norms import (
    layer_norm,
    rms_norm,
    skip_layer_norm,
    skip_layer_norm_,
    skip_rms_norm,
    skip_rms_norm_,
)
from fused_norm.softmaxes import gemm_softmax, linear_log_prob, log_softmax, softmax

if TYPE_CHECKING:
    from fused_norm.fusion import InductorPass, Report, fuse, fuse_graph

__all__ = [
    "InductorPass",
    "LayerNorm",
    "LinearSoftmax",
    "Quantize",
    "RMSNorm",
    "Report",
    "SkipLayerNorm",
    "SkipRMSNorm",
    "build_info",
    "fuse",
    "fuse_graph",
    "gemm_softmax",
    "layer_norm",
    "linear_log_prob",
    "log_softmax",
    "rms_norm",
    "skip_layer_norm",
    "skip_layer_norm_",
    "skip_rms_norm",
    "skip_rms_norm_",
    "softmax",
]


def __getattr__(name: str) -> Any:
    """Fusion imports PyTorch's compiler, which takes seconds, so it waits until it is asked for."""
    if name not in __all__:
        raise AttributeError(f"module 'fused_norm' has no attribute {name!r}")
    from fused_norm import fusion

    return getattr(fusion, name)
