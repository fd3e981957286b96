"""The norm functions pass their options by position, in the order of the extension's table."""

import inspect

import pytest
import torch

from fused_norm import Quantize, Rotary, _dispatch, norms
from fused_norm._operators import NormArguments

FUNCTIONS = [
    f for name, f in vars(norms).items() if name.strip("_").endswith(("layer_norm", "rms_norm"))
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_every_option_reaches_the_field_of_its_name(function, monkeypatch):
    def record(out, in_place, *fields):
        seen.update(NormArguments(*fields)._asdict(), out=out)
        return torch.empty(0)

    seen = {}
    monkeypatch.setattr(_dispatch._C, "norm", record)
    options = {name: object() for name in inspect.signature(function).parameters}
    del options["quantize"], options["rotary"]
    bundles = {"quantize": Quantize(object(), object(), object()), "rotary": Rotary(1, 2, 3)}
    function(**options, **bundles)
    options |= dict(
        zip(["code_dtype", "code_scale", "group_size"], bundles["quantize"], strict=True)
    )
    assert seen.items() >= (options | bundles["rotary"]._asdict()).items()
