"""Fused residual add + LayerNorm/RMSNorm for PyTorch inference, on CUDA and CPU."""

from fused_norm._extension import build_info
from fused_norm.modules import LayerNorm, RMSNorm, SkipLayerNorm, SkipRMSNorm
from fused_norm.norms import (
    layer_norm,
    rms_norm,
    skip_layer_norm,
    skip_layer_norm_,
    skip_rms_norm,
    skip_rms_norm_,
)

__all__ = [
    "LayerNorm",
    "RMSNorm",
    "SkipLayerNorm",
    "SkipRMSNorm",
    "build_info",
    "layer_norm",
    "rms_norm",
    "skip_layer_norm",
    "skip_layer_norm_",
    "skip_rms_norm",
    "skip_rms_norm_",
]
