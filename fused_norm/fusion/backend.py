"""`torch.compile(backend="fused_norm")`: Inductor, with one more pass after AOT autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from fused_norm.fusion import (
    attention,
    cache_patterns,
    chains,
    costs,
    floats,
    head_patterns,
    linear_patterns,
    lowering,
    paddings,
    projections,
    roundings,
    sum_norms,
)
from fused_norm.fusion.graphs import source_hash
from fused_norm.fusion.report import Entry, Report
from fused_norm.fusion.rewrite import rewrite

# The first hook after AOT autograd. By the later ones, Inductor has respelled scaled softmaxes.
_HOOK = "joint_custom_pre_pass"


class Backend:
    """Takes Inductor's `mode` and `options`, and the option `report`."""

    def __init__(self) -> None:
        self._with_cuda_graphs: Any = None

    def __call__(
        self,
        graph_module: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        **others: Any,
    ) -> Any:
        options = dict(options or {})
        report = options.pop("report", None)
        if not isinstance(report, Report | None):
            raise TypeError(
                f"fused_norm: the option report is of type {type(report).__name__}; "
                "it must be a fused_norm.Report"
            )
        inductor = torch._TorchCompileInductorWrapper(mode, options, None, **others)
        if inductor.config.get("triton.cudagraphs", inductor_config.triton.cudagraphs):
            self._with_cuda_graphs = inductor

        floats.specialize(graph_module.graph)
        theirs = inductor.config.get(_HOOK, getattr(inductor_config, _HOOK))
        keeps_kernels = attention.chooses_kernels(graph_module)
        if not keeps_kernels:
            attention.densify_masks(graph_module.graph)
            graph_module.recompile()
        inductor.config[_HOOK] = BackendPass(report, theirs, keeps_kernels)
        # A hit in AOT autograd's cache skips the pass, which would then report nothing. Inductor's
        # own cache comes after the pass.
        with autograd_config.patch({} if report is None else {"enable_autograd_cache": False}):
            return inductor(graph_module, example_inputs)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this, to free the CUDA graphs."""
        if self._with_cuda_graphs is not None:
            self._with_cuda_graphs.reset()
            self._with_cuda_graphs = None


class BackendPass(CustomGraphPass):
    """Runs `theirs`, the user's pass or passes for the same hook, and then the rewrites."""

    def __init__(
        self, report: Report | None, theirs: Any = None, keeps_kernels: bool = False
    ) -> None:
        self.report = report
        self.keeps_kernels = keeps_kernels  # of attention
        self.theirs: list[Callable[[Graph], None]] = (
            list(theirs) if isinstance(theirs, list | tuple) else [theirs] if theirs else []
        )

    def __call__(self, graph: Graph) -> None:
        for their_pass in self.theirs:
            their_pass(graph)
        report = Report() if self.report is None else self.report
        sums = roundings.before_softmaxes(graph)
        if any("tangents" in node.name for node in graph.find_nodes(op="placeholder")):
            report.left.append(Entry("a whole graph", "it needs gradients; use torch.no_grad()"))
        else:
            head_patterns.rewrite(graph, report)
            if not self.keeps_kernels:
                cache_patterns.rewrite(graph, report)
            linear_patterns.rewrite(graph, report)
            projections.rewrite(graph, report)
            chains.link(graph, report)
            rewrite(graph, report, partial(costs.extra_pass, stored=sums))
            sum_norms.join(graph, report)
            lowering.mark(graph)
            if not self.keeps_kernels:
                attention.simplify(graph)
                paddings.defer(graph)
        roundings.keep(sums)

    def __deepcopy__(self, memo: dict[int, Any]) -> "BackendPass":
        return self  # Inductor copies its options, and the report must stay the user's

    def uuid(self) -> Any:
        keys = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.theirs]
        return (source_hash(), self.keeps_kernels, *keys) if all(keys) else None


backend = Backend()
