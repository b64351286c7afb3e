"""Threshold files, and what transformers makes of them."""

import json
from copy import deepcopy

import torch


def save_thresholds(path, rules, layers=(0, 1)):
    """`rules` has a mode and a threshold for names such as `mlp.up_proj`. Each layer's are a little larger."""
    entries = {
        f"model.layers.{layer}.{name}": {"mode": mode * (1 + layer / 4), "threshold": threshold * (1 + layer / 4)}
        for layer in layers
        for name, (mode, threshold) in rules.items()
    }
    path.write_text(json.dumps(entries))
    return path


@torch.no_grad()
def pruned_logits(model, path, tokens, prompt_length, finetune=None):
    """The logits, and the share of each kind's inputs that is pruned after the prompt. A fine-tune's delta is dense."""
    runner, masks = deepcopy(finetune or model), {}
    for name, rule in json.loads(path.read_text()).items():

        def prune(_, inputs, y, name=name, rule=rule):
            centred = inputs[0][0, prompt_length:] - rule["mode"]
            mask = centred.abs() <= rule["threshold"]
            masks.setdefault(name.split(".")[-1].removesuffix("_proj"), []).append(mask)
            y[0, prompt_length:] -= (centred * mask) @ model.get_submodule(name).weight.T

        runner.get_submodule(name).register_forward_hook(prune)
    logits = runner(torch.tensor([tokens])).logits[0]
    return logits, {kind: torch.cat(each).float().mean().item() for kind, each in masks.items()}
