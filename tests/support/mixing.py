"""What transformers makes of a Mixtral that skips experts or inputs, and of a checkpoint's experts."""

import json
from copy import deepcopy

import torch
from torch.nn import functional


def save_pruning(path, *layers, **fields):
    path.write_text(json.dumps({"format_version": 1, "layers": layers, **fields}))
    return path


def has_experts(layer):
    return hasattr(layer.mlp, "experts")


def skipping(model, path):
    """A copy that goes by the file, and a list that gets each layer's mask of skipped experts."""
    model, fields, masks = deepcopy(model), json.loads(path.read_text()), []
    for layer, rule in zip(filter(has_experts, model.model.layers), fields["layers"], strict=True):

        def skip(_, inputs, outputs, rule=rule):
            (x,), (logits, weights, choices) = inputs, outputs
            is_protected = torch.arange(len(x)) < fields.get("protected_tokens", 4)
            is_protected |= x.abs().sum(1) >= rule.get("magnitude", torch.inf)
            masks.append((weights / weights[:, :1] < rule["ratio"]) & ~is_protected[:, None])
            return logits, functional.normalize(weights * ~masks[-1], p=1), choices

        layer.mlp.gate.register_forward_hook(skip)
    return model, masks


def matrices(experts):
    """Views of a layer's stacks, under the names that published checkpoints have."""
    for number, (gate_up, down) in enumerate(zip(experts.gate_up_proj.data, experts.down_proj.data, strict=True)):
        yield from zip((f"{number}.w{each}" for each in "132"), (*gate_up.chunk(2), down), strict=True)


def sparse(model, base, path, prompt_length):
    """A copy whose experts prune what the base's weights read after the prompt, and each kind's masks."""
    model, rules, masks = deepcopy(model), json.loads(path.read_text()), {"w1": [], "w3": [], "w2": []}
    for number, (layer, original) in enumerate(zip(model.model.layers, base.model.layers, strict=True)):
        if not has_experts(layer):
            continue
        own, usual = (dict(matrices(each.mlp.experts)) for each in (layer, original))

        def linear(name, x, token, is_counted, number=number, own=own, usual=usual):
            rule = rules.get(f"model.layers.{number}.block_sparse_moe.experts.{name}")
            if not rule or token < prompt_length:
                return own[name] @ x
            mask = (x - rule["mode"]).abs() <= rule["threshold"]
            masks[name[-2:]].append(mask & is_counted)
            return own[name] @ x - usual[name] @ ((x - rule["mode"]) * mask)

        def forward(states, choices, weights, linear=linear):
            y = torch.zeros_like(states)
            for token, x in enumerate(states):
                for expert, weight in zip(choices[token].tolist(), weights[token], strict=True):
                    gate, up = (linear(f"{expert}.{part}", x, token, weight > 0) for part in ("w1", "w3"))
                    y[token] += weight * linear(f"{expert}.w2", functional.silu(gate) * up, token, weight > 0)
            return y

        layer.mlp.experts.forward = forward
    return model, masks


def compressed(base, finetune):
    """The fine-tune as BitDelta leaves it before distilling. Its routers stay whole."""
    model = deepcopy(finetune)
    for own, usual in zip(model.model.layers, base.model.layers, strict=True):
        pairs = [
            [matrix for _, matrix in matrices(each.mlp.experts)] if has_experts(each) else [] for each in (own, usual)
        ]
        for held, layer in zip(pairs, (own, usual), strict=True):
            held += [each.data for name, each in layer.named_parameters() if "_proj" in name and each.ndim == 2]
        for tuned, original in zip(*pairs, strict=True):
            difference = tuned - original
            tuned.copy_(original + difference.abs().mean() * torch.where(difference >= 0, 1, -1))
    return model
