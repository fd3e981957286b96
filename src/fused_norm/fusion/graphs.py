"""The graph rewriter for an exported module, and as a pass for Inductor."""

import math
from pathlib import Path
from typing import Any

from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, GraphModule, Node

from fused_norm.fusion import nodes, softmax_patterns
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
            rewrite(module.graph, report or Report())
            module.recompile()
    return graph_module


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
        rewrite(graph, self.report or Report(), self._objection)

    def __deepcopy__(self, memo: dict[int, Any]) -> "InductorPass":
        return self  # Inductor copies its options, and the report must stay the user's

    def uuid(self) -> Any:
        if self.report is not None:
            return None  # a cached graph would report nothing
        files = tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))
        return get_hash_for_files(files, f"{self.min_elements} {self.min_width}")

    def _objection(self, match: Match, region: set[Node]) -> str | None:
        result = value(match.result)
        if math.prod(map(nodes.typical, result.shape)) < self.min_elements:
            return "it has fewer than min_elements"
        if "centered" not in match.arguments:
            return None if _is_fast_attention_map(match) else "Inductor is as fast"
        rank = len(match.arguments.get("normalized_shape", [None]))
        width = math.prod(map(nodes.typical, result.shape[-rank:]))
        if result.is_cuda and width * (16 if width % 8 else 1) < self.min_width:
            return "Inductor is as fast below min_width"
        tensors = [node for node in match.inputs() if nodes.is_float(node)]
        if len({result.dtype, *map(nodes.dtype, tensors)}) > 1 or any(
            nodes.typical(value(node).stride(-1)) != 1 for node in tensors
        ):
            return "Inductor is as fast on mixed dtypes and strided rows"
        for node in tensors:
            if nodes.same_shape(node, match.result) and not _is_stored(node, region):
                return "Inductor can merge it with what comes before"
        if not _is_read_whole(match.result):
            return "Inductor can merge it with what comes after"
        return None


def _is_fast_attention_map(match: Match) -> bool:
    result, given = value(match.result), match.arguments
    if "a" not in given or given.keys() & {"bias", "mask"}:
        return False
    on_tensor_cores = result.is_cuda and result.dtype in nodes.HALVES
    width = nodes.typical(result.shape[-1])
    return on_tensor_cores and softmax_patterns.depth(given) <= 128 and width >= 512


def _is_view(node: Node) -> bool:
    return nodes.name(node) == "getitem" or getattr(node.target, "is_view", False)


def _is_external(node: Node) -> bool:
    """Whether Inductor calls it as it is, so that its operands and results are in memory."""
    name = nodes.name(node)
    products = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_mm", "_int_mm")
    return name is None or name in products or name.startswith("_scaled_dot_product")


def _is_stored(node: Node, region: set[Node]) -> bool:
    if _is_external(node) or any(user not in region for user in node.users):
        return True
    return _is_view(node) and _is_stored(nodes.first(node), region | {node})


def _is_read_whole(node: Node) -> bool:
    return any(_is_external(u) or (_is_view(u) and _is_read_whole(u)) for u in node.users)
