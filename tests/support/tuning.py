"""Tiny fine-tunes, their deltas, and what transformers makes of the same arithmetic."""

import io
import json
from contextlib import redirect_stdout
from copy import deepcopy

import pytest
import torch

from tests.support import tiny
from ui.cli import main


def ingot(*words):
    """A command's stdout. It runs in this process, which has already paid for importing torch."""
    with redirect_stdout(io.StringIO()) as output:
        main(list(map(str, words)))
    return output.getvalue()


def ingot_error(*words):
    with pytest.raises(SystemExit, match=r"^error: ") as refusal:
        ingot(*words)
    return str(refusal.value)


def create(base, finetune, output, *options):
    return json.loads(
        ingot("delta", "create", "--base", base, "--finetune", finetune, "-o", output, "--json", *options)
    )


def tuned(model, seed, added_tokens=0):
    """Every weight moves. Inputs of a matrix move by different amounts, which one bit cannot tell."""
    torch.manual_seed(seed)
    model = deepcopy(model)
    model.resize_token_embeddings(model.config.vocab_size + added_tokens, mean_resizing=False)
    for each in model.parameters():
        each.data += torch.randn_like(each) * torch.rand(each.shape[-1]) * 0.06
    return model


def compressed(base, finetune):
    """The fine-tune as BitDelta leaves it before distilling."""
    model = deepcopy(finetune)
    for name, each in model.named_parameters():
        if name.endswith("_proj.weight"):
            difference = each.data - (original := base.get_parameter(name).data)
            each.data = original + difference.abs().mean() * torch.where(difference >= 0, 1, -1)
    return model


def save_delta(base, finetune, folder, *options):
    """`base` is a checkpoint's folder."""
    create(base, tiny.save(finetune, folder.with_suffix(".tuned")), folder, "--steps=0", *options)
    return folder


def save_original(base, finetune, folder):
    """A `diff.pt`, written from the description of its format."""
    tensors = {}
    for name, each in finetune.named_parameters():
        if name.endswith("_proj.weight"):
            difference, module = each.data - base.get_parameter(name).data, name.removesuffix(".weight")
            bits = (difference >= 0).T.unflatten(0, (-1, 32)).long()
            tensors[f"{module}.mask"] = (bits << torch.arange(32)[:, None]).sum(1).int()
            tensors[f"{module}.coeff"] = torch.nn.Parameter(difference.abs().mean())
        else:
            tensors[name] = each
    folder.mkdir(exist_ok=True)
    torch.save(tensors, folder / "diff.pt")
    return folder / "diff.pt"
