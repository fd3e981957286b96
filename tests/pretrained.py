"""Real activations and weights, recorded from pretrained models on real text.

`python tests/pretrained.py FILE` saves the recordings. With FUSED_NORM_RECORDINGS=FILE the tests
read them from there, for a machine that cannot download models.
"""

import functools
import os
import sys

import torch

# The opening of Charles Darwin's "On the Origin of Species" (1859).
TEXT = (
    "When on board H.M.S. Beagle, as naturalist, I was much struck with certain facts in the "
    "distribution of the inhabitants of South America, and in the geological relations of the "
    "present to the past inhabitants of that continent. These facts seemed to me to throw some "
    "light on the origin of species, that mystery of mysteries, as it has been called by one of "
    "our greatest philosophers."
)
BERT, GPT2 = "google-bert/bert-base-uncased", "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name, kind="AutoModel", **options):
    import transformers

    model = getattr(transformers, kind).from_pretrained(name, **options).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    return model.requires_grad_(False), tokens


def passages(tokens):
    """The text as a batch of short pieces."""
    return tokens["input_ids"][0].unfold(0, 10, 10)


def error_ratio(ours, theirs, exact):
    """The median over a batch. In one passage, a changed last bit can quadruple a model's error."""
    ours, theirs = ((each - exact).flatten(1).norm(dim=1) for each in (ours, theirs))
    return (ours / theirs).median()


def record_calls(model, tokens):
    """Each module's positional arguments and output."""
    calls = {}
    for module in model.modules():
        module.register_forward_hook(lambda m, args, out: calls.__setitem__(m, (args, out)))
    model(**tokens)
    return calls


def skip_norm_case(norm, branch, skip, calls):
    assert torch.equal(branch + skip, calls[norm][0][0])
    case = {"input": branch, "skip": skip, "weight": norm.weight.data, "bias": norm.bias.data}
    return case | {"eps": norm.eps, "output": calls[norm][1]}


def record_bert_norms():
    model, tokens = load(BERT)
    calls = record_calls(model, tokens)
    blocks = [b for layer in model.encoder.layer for b in (layer.attention.output, layer.output)]
    return [skip_norm_case(b.LayerNorm, calls[b.dense][1], calls[b][0][1], calls) for b in blocks]


def record_gpt2_norms():
    model, tokens = load(GPT2)
    calls = record_calls(model, tokens)
    cases = []
    for block, after in zip(model.h, [*(b.ln_1 for b in model.h[1:]), model.ln_f], strict=True):
        for norm, branch, before in [
            (block.ln_2, block.attn, block.ln_1),
            (after, block.mlp, block.ln_2),
        ]:
            cases.append(skip_norm_case(norm, calls[branch.c_proj][1], calls[before][0][0], calls))
    return cases


def record_gpt2_attention():
    """Each layer's queries and keys in bfloat16, and the maps that the model's own code made."""
    model, tokens = load(GPT2, attn_implementation="eager", dtype=torch.bfloat16)
    calls = record_calls(model, tokens)
    layers = []
    for block in model.h:
        attention = block.attn
        packed = calls[attention.c_attn][1].unflatten(-1, (3, attention.num_heads, -1))
        queries, keys, _ = packed.permute(2, 0, 3, 1, 4)
        layers.append({"queries": queries, "keys": keys, "maps": calls[attention][1][1]})
    return layers


RECORDERS = {
    "bert norms": record_bert_norms,
    "gpt2 norms": record_gpt2_norms,
    "gpt2 attention": record_gpt2_attention,
}


@functools.cache
def recording(name):
    path = os.environ.get("FUSED_NORM_RECORDINGS")
    return torch.load(path)[name] if path else RECORDERS[name]()


if __name__ == "__main__":
    torch.save({name: record() for name, record in RECORDERS.items()}, sys.argv[1])
