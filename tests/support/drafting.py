"""Draft heads in the published format, and a proposer that knows the answer."""

import json
from itertools import count

import torch

from runtime.scheduler.speculation.ngram import NgramProposer


def save_head(folder, hidden=64, vocab_size=400, layers=1, bias=True, qkv_bias=False, **fields):
    """With random weights, so it is nearly always wrong."""
    torch.manual_seed(0)
    shapes = {"fc.weight": (hidden, 2 * hidden)} | ({"fc.bias": (hidden,)} if bias else {})
    for layer in (f"layers.{number}" for number in range(layers)):
        shapes |= {f"{layer}.self_attn.{part}_proj.weight": (hidden, hidden) for part in "qkvo"}
        shapes |= {f"{layer}.self_attn.{part}_proj.bias": (hidden,) for part in "qkv" if qkv_bias}
        shapes |= {f"{layer}.mlp.{part}_proj.weight": (72, hidden) for part in ("gate", "up")}
        shapes |= {f"{layer}.mlp.down_proj.weight": (hidden, 72), f"{layer}.post_attention_layernorm.weight": (hidden,)}
        shapes |= {f"{layer}.input_layernorm.weight": (hidden,)} if layer != "layers.0" else {}
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: (torch.randn(shape) * 0.1 + ("norm" in name)).half() for name, shape in shapes.items()}
    torch.save(tensors, folder / "pytorch_model.bin")
    config = dict(model_type="llama", hidden_size=hidden, vocab_size=vocab_size, intermediate_size=72, bias=bias)
    config |= dict(num_attention_heads=4, num_hidden_layers=layers, qkv_bias=qkv_bias) | fields
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def oracle_drafts(monkeypatch, *texts, wrong=()):
    """Make the n-gram proposer draft the rest of whichever text it is in, except at the positions in `wrong`."""

    def propose(_, tokens):
        text = next((each for each in texts if each[: len(tokens)] == list(tokens)), [])
        rest = [token ^ (position in wrong) for position, token in enumerate(text)][len(tokens) :]
        return zip(rest, count(16))

    monkeypatch.setattr(NgramProposer, "propose", propose)
