"""The graph routes, as the tests of fuse_graph and of the backend take them."""

import contextlib
import copy

import torch
import transformers
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table

import fused_norm
from fused_norm.fusion.backend import BackendPass
from fused_norm.fusion.rewrite import rewrite


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def exported(function, arguments, report):
    module = torch.export.export(Function(function), copy.deepcopy(arguments)).module()
    return fused_norm.fuse_graph(module, report=report)


def decomposed(function, arguments, report):
    program = torch.export.export(Function(function), copy.deepcopy(arguments))
    return fused_norm.fuse_graph(program.run_decompositions().module(), report=report)


def after_aot(graph_pass):
    """A backend that gives `graph_pass` the graph that Inductor would, and generates no code."""

    def compiler(module, _):
        graph_pass(module.graph)
        module.recompile()
        return module

    return aot_autograd(
        fw_compiler=compiler,
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,
    )


def traced(function, arguments, report):
    """Every match in the backend's graph, whatever Inductor could merge."""
    torch.compiler.reset()
    backend = after_aot(lambda graph: rewrite(graph, report))
    return torch.compile(function, backend=backend, fullgraph=True)


def without_codegen(function, report=None, **settings):
    """The backend's own pass, with its choices."""
    torch.compiler.reset()
    return torch.compile(function, backend=after_aot(BackendPass(report)), **settings)


def compiled(function, report=None, options=None, **settings):
    torch.compiler.reset()
    options = options if report is None else {"report": report} | (options or {})
    return torch.compile(function, backend="fused_norm", options=options, **settings)


@contextlib.contextmanager
def operators():
    """Gives a list that will hold the profiler's events, less those of redispatches."""
    events = []
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        yield events
    events += [e for e in profile.events() if getattr(e.cpu_parent, "name", None) != e.name]


def ours(events):
    names = (event.name.partition("::") for event in events)
    return [name for namespace, _, name in names if namespace == "fused_norm"]


def small_model(family, device, kind=transformers.AutoModel, layers=2, **settings):
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    if family not in ("bert", "gpt2"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 16}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=layers, **sizes, **tokens)
    model = kind.from_config(config, **settings).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        # Large enough that attention tells one key from another.
        parameter.normal_(*((0.5, 1) if parameter.dim() == 1 and "weight" in name else (0, 0.15)))
    return model.to(device)
