"""Lets PyTorch's attention take its fastest kernel that gives the same result.

While it is traced, transformers builds a full mask where its eager code passes none, and so copies
the keys and values of grouped heads.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor.decomposition import select_decomp_table
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import _sdpa_kernel

from fused_norm.fusion import nodes, ordering
from fused_norm.fusion.masks import Mask
from fused_norm.fusion.nodes import first, name, value

_CUDNN = "_scaled_dot_product_cudnn_attention"
KERNELS = (
    _CUDNN,
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
)
_PARAMETERS = ("query", "key", "value", "attn_mask")
_MASK_STEPS = ("where", "scalar_tensor", "full", "constant_pad_nd", "slice", "expand", "clone")


def chooses_kernels(module: GraphModule) -> bool:
    """Whether Dynamo's graph enters `sdpa_kernel`, of which AOT autograd's has no trace."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    return any(node.target is _sdpa_kernel for graph in graphs for node in graph.nodes)


def densify_masks(graph: Graph, device: str = "cuda") -> None:
    """In Dynamo's graph, copies each mask whose keys are not adjacent in memory.

    No fused CUDA kernel takes such a mask, and AOT autograd would spell the attention out.
    """
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        mask = (dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs).get("attn_mask")
        example = mask.meta.get("example_value") if isinstance(mask, Node) else None
        if not isinstance(example, Tensor) or example.device.type != device or not example.dim():
            continue
        if nodes.typical(example.stride(-1)) == 1 or node.meta["example_value"].requires_grad:
            continue
        assert isinstance(mask, Node)
        readers = list(node.users)
        with graph.inserting_before(node):
            dense = graph.call_method("contiguous", (mask,))
        node.replace_input_with(mask, dense)
        # Spelled-out attention gives zeros for a row that keeps no key, and cuDNN's does not.
        with graph.inserting_before(node.next):
            if example.dtype != torch.bool:
                dense = graph.call_method("ne", (dense, -torch.inf))
            rows = graph.call_method("any", (dense, -1, True))
            result = graph.call_function(torch.where, (rows, node, 0.0))
            # Its result is contiguous, too.
            if not all(map(_takes_any_layout, readers)):
                result = graph.call_method("contiguous", (result,))
        result.meta["example_value"] = node.meta["example_value"]
        for reader in readers:
            reader.replace_input_with(node, result)


def _takes_any_layout(reader: Node) -> bool:
    if reader.target in ("transpose", "permute"):
        return all(map(_takes_any_layout, reader.users))
    return reader.target in ("contiguous", "reshape")


@dataclass(frozen=True)
class _Form:
    """How scaled_dot_product_attention is called."""

    is_causal: bool
    scale: float | None
    last_row: bool = False  # of the mask stands for all its rows
    grouped: bool = False  # the key and the value are [batch, groups, 1, keys, width]

    def run(self, query: Tensor, key: Tensor, value: Tensor, mask: Any = None) -> Tensor:
        if self.grouped:
            key, value = key.squeeze(2), value.squeeze(2)
        if self.last_row:
            mask = mask[..., -1:, :].clone(memory_format=torch.contiguous_format)
        grouped = not nodes.same_sizes(query.shape[1:2], key.shape[1:2])
        # The kernels take a mask beside is_causal, but this function may not: see `_set_causal`.
        causal = self.is_causal and mask is None
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=self.scale, enable_gqa=grouped
        )


def simplify(graph: Graph) -> None:
    """In AOT autograd's graph, calls each fused attention kernel with less to read."""
    simplifier = _Simplifier()
    kernels = [node for node in graph.nodes if name(node) in KERNELS]
    for kernel in kernels:
        simplifier.visit(kernel)
    if kernels:
        graph.eliminate_dead_code()


class _Simplifier:
    """A model's layers are alike, so each mask is built and examined once, and each form traced."""

    def __init__(self) -> None:
        self.twins: dict[str, Node] = {}
        self.choices: dict[str, tuple[bool, _Form]] = {}
        self.traces: dict[str, Graph] = {}

    def visit(self, kernel: Node) -> None:
        if not is_plain(kernel):
            return
        given = nodes.arguments(kernel)
        (result,) = nodes.users(kernel)
        _remove_needless_zeroing(result)
        self._share_mask(kernel)
        query, key, value = (given[role] for role in ("query", "key", "value"))
        stock = form = _Form(given["is_causal"], given["scale"])
        bias = bias_of(kernel)
        masks = [_unpadded(bias)] if bias else []
        if masks:
            shape = logits_shape(kernel)
            question = str((masks, name(kernel), shape, stock))
            if question not in self.choices:
                self.choices[question] = _choose(masks[0], kernel, stock)
            needed, form = self.choices[question]
            masks = masks if needed else []

        calls = (
            [(form, [query, key, value, *masks])] if form != stock or (bias and not masks) else []
        )
        groups = groups_of(key), groups_of(value)
        if groups[0] and groups[1] and nodes.same_shape(groups[0], groups[1]):
            calls.insert(0, (replace(form, grouped=True), [query, groups[0], groups[1], *masks]))
        for form, operands in calls:
            traced = self._trace(form, operands, result)
            chosen = [name(node) for node in traced.nodes if name(node) in KERNELS]
            # Kernels differ in what they give for a row that keeps no key.
            fits = chosen == [name(kernel)] if masks else bool(chosen)
            if fits and not ordering.may_read_late(operands):
                simpler = _inline(traced, operands, kernel, result)
                self._share_mask(simpler)
                if form.is_causal and masks:
                    _set_causal(simpler)
                return

    def _share_mask(self, kernel: Node) -> None:
        if bias := bias_of(kernel):
            kernel.replace_input_with(bias, self._first_twin(bias))

    def _first_twin(self, node: Node) -> Node:
        """The earliest mask that is converted and padded as this one is."""
        if name(node) not in _MASK_STEPS:
            return node
        for operand in node.all_input_nodes:
            node.replace_input_with(operand, self._first_twin(operand))
        twin = self.twins.setdefault(str((node.target, node.args, node.kwargs)), node)
        return min(twin, node)

    def _trace(self, form: _Form, operands: list[Node], result: Node) -> Graph:
        """PyTorch chooses the kernel. The result has the layout that later views rely on."""
        stock = value(result)
        order = nodes.memory_order(stock)

        def run(*tensors: Tensor) -> Tensor:
            output = form.run(*tensors)
            if nodes.memory_order(output) == order and output.permute(order).is_contiguous():
                return output
            return output.permute(order).contiguous().permute(*map(order.index, range(len(order))))

        tensors = [value(operand) for operand in operands]
        question = str((form, order, [(t.shape, t.stride(), t.dtype, t.device) for t in tensors]))
        if question not in self.traces:
            mode: Any = detect_fake_mode(tensors)
            with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
                # One tensor in two roles would be traced as one input.
                inputs = [tensor.detach() for tensor in tensors]
                try:
                    self.traces[question] = make_fx(run, select_decomp_table())(*inputs).graph
                except RuntimeError:  # no kernel that is enabled takes this form
                    self.traces[question] = Graph()
        return self.traces[question]


def _inline(traced: Graph, operands: list[Node], kernel: Node, result: Node) -> Node:
    """Puts it in the place of `kernel` and its `result`, and returns the new kernel."""
    copies = dict(zip(traced.find_nodes(op="placeholder"), operands, strict=True))
    with kernel.graph.inserting_before(kernel):
        output: Any = kernel.graph.graph_copy(traced, copies)
    result.replace_all_uses_with(output)
    return next(node for node in copies.values() if name(node) in KERNELS)


def _set_causal(kernel: Node) -> None:
    assert isinstance(kernel.target, OpOverload)
    given = nodes.arguments(kernel) | {"is_causal": True}
    formals = kernel.target._schema.arguments
    kernel.args = tuple(given[formal.name] for formal in formals if not formal.kwarg_only)
    kernel.kwargs = {formal.name: given[formal.name] for formal in formals if formal.kwarg_only}


def _choose(bias: Node, kernel: Node, stock: _Form) -> tuple[bool, _Form]:
    """Whether the mask is needed, and the form of the call."""
    mask, shape = mask_of(kernel), logits_shape(kernel)
    if mask.keeps_all():
        return False, stock
    if (stock.is_causal or mask.hides_future()) and mask.keeps_past():
        return False, replace(stock, is_causal=True)
    # The flag lets a kernel skip half its blocks. But with finite values, a row that keeps no key
    # has weights on the future too.
    same = mask.erases_future() or (mask.hides_future() and mask.keeps_diagonal())
    causal = stock.is_causal or (same and nodes.same_sizes(shape[2:3], shape[3:]))
    rows = value(bias).dim() > 1 and not nodes.same_sizes(value(bias).shape[-2:-1], [1])
    last_row = rows and mask.has_one_row(past_only=causal)
    return True, replace(stock, is_causal=causal, last_row=last_row)


def is_plain(kernel: Node) -> bool:
    """Whether its result alone is read, and is the same with `is_causal` as with such a mask."""
    given = nodes.arguments(kernel)
    if [result.args[1:] for result in nodes.users(kernel)] != [(0,)] or given["dropout_p"]:
        return False
    # The kernels hide the future before they scale, so that a negative scale would show it.
    return given["scale"] is None or (nodes.number(given["scale"]) or 0) > 0


def logits_shape(kernel: Node) -> list[Any]:
    given = nodes.arguments(kernel)
    return [*value(given["query"]).shape[:3], value(given["key"]).shape[2]]


def mask_of(kernel: Node) -> Mask:
    bias = bias_of(kernel)
    assert bias is not None
    bias = _unpadded(bias)
    return Mask(_boolean(bias) if name(kernel) == _CUDNN else bias, logits_shape(kernel))


def bias_of(kernel: Node) -> Node | None:
    given = nodes.arguments(kernel)
    bias: Node | None = given.get("attn_bias") or given.get("attn_mask")
    return bias


def kept_keys(kernel: Node) -> Node | None:
    """The boolean mask of which the kernel's bias is PyTorch's conversion."""
    if (bias := bias_of(kernel)) is None:
        return None
    bias = _unpadded(bias)
    mask = _boolean(bias, -math.inf)
    mask = _boolean(bias) if mask is bias and name(kernel) == _CUDNN else mask
    return mask if nodes.dtype(mask) == torch.bool else None


def _unpadded(bias: Node) -> Node:
    """The mask before PyTorch aligned its rows and expanded it for the kernel."""
    node = bias
    while name(node) in ("expand", "slice"):
        if name(node) == "slice" and name(first(node)) == "constant_pad_nd":
            padding, source = nodes.arguments(first(node))["pad"], first(first(node))
            cut = nodes.arguments(node)
            undoes = not any(padding[::2]) and not cut["start"] and cut["step"] == 1
            return source if undoes and nodes.same_shape(source, node) else node
        old, new = value(first(node)).shape, value(node).shape
        if (
            name(node) == "slice"
            or len(old) not in (2, 4)
            or not nodes.same_sizes(old[-1:], new[-1:])
        ):
            break
        node = first(node)
    return node


def _boolean(bias: Node, hidden: float = -65504) -> Node:
    """The boolean mask, if it is one with that value for False: PyTorch 2.11's for cuDNN."""
    if name(bias) != "where" or not nodes.same_shape(first(bias), bias):
        return bias
    choices = [nodes.number(choice) for choice in bias.args[1:]]
    return first(bias) if choices == [0, hidden] else bias


def groups_of(repeated: Node) -> Node | None:
    """The [batch, groups, 1, keys, width] of which it is a copy for each head of a group."""
    if name(repeated) not in ("view", "_unsafe_view", "reshape") or not nodes.is_float(
        first(repeated)
    ):
        return None
    expanded = first(repeated)
    expanded = first(expanded) if name(expanded) == "clone" else expanded
    if name(expanded) != "expand" or value(expanded).dim() != 5:
        return None
    batch, groups, count, keys, width = value(expanded).shape
    source = first(expanded)
    fits = nodes.same_sizes(value(source).shape, [batch, groups, 1, keys, width])
    merges = nodes.same_sizes(value(repeated).shape, [batch, groups * count, keys, width])
    return source if fits and merges and nodes.dtype(source) == nodes.dtype(repeated) else None


def _remove_needless_zeroing(result: Node) -> None:
    """Undoes the last step of `densify_masks`, if every row keeps a key."""
    for user in list(result.users):
        if (
            name(user) != "where"
            or user.args[1:2] != (result,)
            or not nodes.same_shape(user, result)
        ):
            continue
        alike = nodes.dtype(user) == nodes.dtype(result)
        alike &= nodes.same_sizes(value(user).stride(), value(result).stride())
        if alike and Mask(first(user), value(user).shape).keeps_all():
            user.replace_all_uses_with(result)
