"""`torch.compile(backend="fused_norm")`: fused operators, and PyTorch's own for the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.utils import to_fake_tensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx

from fused_norm.fusion.graphs import fuse_graph
from fused_norm.fusion.report import Entry, Report
from fused_norm.fusion.rewrite import call_directly

# The changes of global state that tracing keeps, or can do without.
_TRACED = (
    torch._C._set_grad_enabled,
    _enter_autocast,
    _exit_autocast,
    torch._C._log_api_usage_once,
)


def backend(
    graph_module: GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    options = dict(options or {})
    report = options.pop("report", None) or Report()
    if options:
        raise TypeError(f"fused_norm: {min(options)} is not an option; the one option is report")
    if lost := _lost_in_tracing(graph_module.graph):
        report.left.append(Entry(lost.name, "this graph: tracing it would lose this call's effect"))
        return graph_module.forward
    mode: Any = torch._guards.TracingContext.get().fake_mode
    fakes = [to_fake_tensor(x, mode) if torch.is_tensor(x) else x for x in example_inputs]
    # Before autograd, which would keep each norm's intermediates for the backward pass.
    with mode, torch.fx.traceback.preserve_node_meta():
        traced = make_fx(_Autocasting(graph_module).run, pre_dispatch=True)(*fakes)
    before = len(report.fused)
    fuse_graph(traced, report=report)
    if len(report.fused) == before:
        return graph_module.forward
    call_directly(traced.graph)
    traced.recompile()
    return traced.forward


def _lost_in_tracing(graph: Graph) -> Node | None:
    """An autograd.Function whose backward is needed, or a call that only changes global state."""
    node: Node
    for node in graph.nodes:
        if (
            node.target is torch.ops.higher_order.autograd_function_apply
            and torch.is_grad_enabled()
        ):
            return node
        if node.op == "call_function" and node.target not in _TRACED:
            values = [n.meta.get("example_value") for n in (node, *node.all_input_nodes)]
            if all(value is None for value in values):
                return node
    return None


class _Autocasting(Interpreter):
    """The tracer records Dynamo's autocast nodes without applying them to dtypes."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _enter_autocast:
            return torch.autocast(*args).__enter__()
        if target is _exit_autocast:
            return args[0].__exit__(None, None, None)
        return super().call_function(target, args, kwargs)
