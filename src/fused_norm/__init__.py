"""Fused residual add + norm, softmax and GEMM + softmax for PyTorch inference, on CUDA and CPU."""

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

__all__ = [
    "LayerNorm",
    "LinearSoftmax",
    "RMSNorm",
    "SkipLayerNorm",
    "SkipRMSNorm",
    "build_info",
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
