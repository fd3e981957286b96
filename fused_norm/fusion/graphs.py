"""The graph rewriter for an exported module, and as a pass for Inductor."""

import math
from functools import cache
from pathlib import Path
from typing import Any

from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, GraphModule, Node

from fused_norm.fusion import costs, nodes, ordering
from fused_norm.fusion.match import Match
from fused_norm.fusion.nodes import value
from fused_norm.fusion.report import Report
from fused_norm.fusion.rewrite import rewrite


def fuse_graph(graph_module: GraphModule, *, report: Report | None = None) -> GraphModule:
    """Rewrites `torch.export.export(...).module()` in place, and returns it."""
    if not isinstance(graph_module, GraphModule) or not any(
        "val" in node.meta for node in graph_module.graph.nodes
    ):
        raise TypeError(
            f"fuse_graph: graph_module is of type {type(graph_module).__name__}; it must be a "
            "GraphModule with recorded shapes, such as torch.export.export(...).module()"
        )
    for module in graph_module.modules():
        if isinstance(module, GraphModule):
            rewrite(module.graph, Report() if report is None else report)
            module.recompile()
    return graph_module


@cache
def source_hash() -> bytes:
    """Part of the key under which Inductor caches what our passes have rewritten."""
    return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parents[1].rglob("*.py")))))


class InductorPass(CustomGraphPass):
    """For `torch.compile(model, options={"post_grad_custom_pre_pass": InductorPass()})`.

    It leaves to Inductor whatever that could merge with neighbouring operators, and tensors of
    fewer than `min_elements`, for which an operator's call costs more than Inductor's own. On CUDA
    it also leaves norms narrower than `min_width`, or than a sixteenth of that if their width is
    no multiple of 8: Inductor's kernels for those reach the memory limit too, and reuse buffers.
    """

    def __init__(
        self, *, report: Report | None = None, min_elements: int = 1 << 18, min_width: int = 1 << 16
    ) -> None:
        self.report = report
        self.min_elements = min_elements
        self.min_width = min_width

    def __call__(self, graph: Graph) -> None:
        rewrite(graph, Report() if self.report is None else self.report, self._objection)

    def __deepcopy__(self, memo: dict[int, Any]) -> "InductorPass":
        return self  # Inductor copies its options, and the report must stay the user's

    def uuid(self) -> Any:
        if self.report is not None:
            return None  # a cached graph would report nothing
        return source_hash(), self.min_elements, self.min_width

    def _objection(self, match: Match, region: set[Node]) -> str | None:
        result = value(match.result)
        if costs.elements(match.result) < self.min_elements:
            return "it has fewer than min_elements"
        if "centered" not in match.arguments:
            return "Inductor is as fast"
        rank = len(match.arguments.get("normalized_shape", [None]))
        width = math.prod(map(nodes.typical, result.shape[-rank:]))
        if result.is_cuda and width * (16 if width % 8 else 1) < self.min_width:
            return "Inductor is as fast below min_width"
        tensors = [node for node in match.inputs() if nodes.is_float(node)]
        if len({result.dtype, *map(nodes.dtype, tensors)}) > 1:
            return "Inductor is as fast on mixed dtypes"
        if ordering.may_read_late(tensors):
            return costs.OVERWRITTEN
        return costs.merges(match, region)
