"""Lets a large attention look at its padding mask when it runs, as eager transformers does.

cuDNN takes up to three times as long with a mask. Whether it needs one, and whether `is_causal`
may go with it, depends on data that no graph shows.
"""

import math
import operator
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch.fx import Graph, Node

from fused_norm.fusion import attention, nodes
from fused_norm.fusion.match import Call
from fused_norm.fusion.nodes import value
from fused_norm.fusion.rewrite import emit, erase_unread

# Of one attention. A smaller one gains less than the host's wait for the mask costs.
LEAST_MULTIPLICATIONS = 1 << 34
_CUDNN = torch.ops.aten._scaled_dot_product_cudnn_attention.default


class Padding(IntEnum):
    NONE = 0
    AFTER_FIRST_KEY = 1  # so every query keeps a key
    ANY = 2


def _last_row(bias: Tensor) -> Tensor:
    return bias[..., -1:, :].clone(memory_format=torch.contiguous_format)


def _inspect(bias: Tensor) -> tuple[Tensor, Tensor]:
    """The mask's last row, and its Padding on the CPU."""
    row, padding = _last_row(bias), Padding.ANY
    if not torch.cuda.is_current_stream_capturing():
        keys = row.cpu()
        if not keys[..., 0].any():
            padding = Padding.AFTER_FIRST_KEY if keys.any() else Padding.NONE
    return row, torch.tensor(int(padding), device="cpu")


def _inspect_fake(bias: Tensor) -> tuple[Tensor, Tensor]:
    return _last_row(bias), bias.new_empty((), dtype=torch.int64, device="cpu")


def _attend(
    query: Tensor,
    key: Tensor,
    values: Tensor,
    bias: Tensor,
    row: Tensor,
    padding: Tensor,
    is_causal: bool,
    looks_back: bool,
    scale: float | None,
) -> Tensor:
    """It `looks_back` if `is_causal` or `bias` hides the future."""
    forms = (None, looks_back), (row, looks_back), (bias, is_causal)
    mask, causal = forms[int(padding)]
    result: Tensor = _CUDNN(query, key, values, mask, False, 0.0, causal, scale=scale)[0]
    return result


def _attend_fake(query: Tensor, key: Tensor, values: Tensor, bias: Tensor, *_: object) -> Tensor:
    result: Tensor = _CUDNN(query, key, values, bias, False)[0]
    return result


def _register(name: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _LIBRARY.define(name + torch.library.infer_schema(real, mutates_args=()))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fused_norm_backend::{name}", fake, lib=_LIBRARY)


_LIBRARY = torch.library.Library("fused_norm_backend", "FRAGMENT")
_register("inspect_padding", _inspect, _inspect_fake)
_register("attend", _attend, _attend_fake)
_OPERATORS = torch.ops.fused_norm_backend


def defer(graph: Graph) -> None:
    """Runs after `attention.simplify`, which leaves the layers one mask."""
    if config.triton.cudagraphs or config.cpp_wrapper:
        return
    directions: dict[str, bool | None] = {}
    inspected: dict[Node, list[Node]] = {}
    for kernel in graph.find_nodes(op="call_function", target=_CUDNN):
        given, bias = nodes.arguments(kernel), attention.bias_of(kernel)
        shape = attention.logits_shape(kernel)
        work = math.prod(map(nodes.typical, [*shape, value(given["query"]).shape[-1]]))
        if not bias or work < LEAST_MULTIPLICATIONS or not attention.is_plain(kernel):
            continue
        question = str((bias, shape, given["is_causal"]))
        if question not in directions:
            directions[question] = _looks_back(kernel)
        if (looks_back := directions[question]) is None:
            continue
        with graph.inserting_before(kernel):
            if bias not in inspected:
                both = emit(graph, Call(_OPERATORS.inspect_padding.default, (bias,)))
                inspected[bias] = emit(graph, [Call(operator.getitem, (both, i)) for i in (0, 1)])
            operands = given["query"], given["key"], given["value"], bias, *inspected[bias]
            options = given["is_causal"], looks_back, given["scale"]
            call = Call(_OPERATORS.attend.default, (*operands, *options))
            (result,) = nodes.users(kernel)
            result.replace_all_uses_with(emit(graph, call, like=kernel))
        erase_unread(result)


def _looks_back(kernel: Node) -> bool | None:
    """Whether the attention is causal. None unless the mask's last row tells all the rest."""
    mask, shape = attention.mask_of(kernel), attention.logits_shape(kernel)
    causal = nodes.arguments(kernel)["is_causal"] or mask.hides_future()
    fits = not causal or nodes.same_sizes(shape[2:3], shape[3:])
    return causal if fits and mask.has_one_row(past_only=causal) else None
