"""Finds norms and softmaxes in users' models and graphs. docs/fusion.md is the manual."""

from fused_norm.fusion.graphs import InductorPass, fuse_graph
from fused_norm.fusion.modules import fuse, unfuse
from fused_norm.fusion.report import Report

__all__ = ["InductorPass", "Report", "fuse", "fuse_graph", "unfuse"]
