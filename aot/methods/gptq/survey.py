"""Estimates the KL that each Linear would add in each format.

A row adds half its output's squared error, times the mean squared gradient that reaches that output from a token which
the model itself draws. A pass up the layers finds the errors, and one back down the gradients.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import torch
from torch import Tensor

from aot.architectures.config import ModelConfig
from aot.methods.gptq.journal import Journal, Results
from aot.methods.gptq.layers import Stop, through_layer
from aot.methods.gptq.rounding import Hessian
from aot.model.reference import Network, Tensors
from aot.quant.formats import Format
from aot.quant.matrices import padded
from aot.quant.quantize import quantize
from runtime.format.layout import EMBEDDING, FINAL_NORM, GROUP, HEAD, projections, round_up

Choices = Mapping[str, Sequence[Format]]  # By the name of a Linear.

_TRACED = 8  # Passages that gradients are found for.
_SAMPLED_ROWS = 256


def relative_errors(matrix: Tensor, forms: Sequence[Format], costs: Tensor | None = None) -> Tensor:
    """For each format, the squared output error of a row whose squared weights sum to 1. `costs` are the inputs'."""
    rows, width = matrix[:: -(-len(matrix) // _SAMPLED_ROWS) | 1].float(), round_up(matrix.shape[1], GROUP)
    rows, costs = padded(rows, len(rows), width), padded(torch.ones(matrix.shape[1]) if costs is None else costs, width)
    errors = ((quantize(rows, each, costs / costs.mean()).matrix() - rows).square() @ costs for each in forms)
    return torch.stack([each.sum() for each in errors]) / rows.square().sum().clamp(min=1e-30)


def survey(config: ModelConfig, tensors: Tensors, tokens: Tensor, choices: Choices, journal: Journal) -> Results:
    """For each Linear, a KL for each of its choices."""
    layers, traced = range(config.num_hidden_layers), tokens[:_TRACED]

    def up(number: int, states: Tensor) -> tuple[Tensor, Results]:
        results = {"inputs": states[0, :_TRACED].clone()}

        def visit(stop: Stop) -> Tensor:
            results[stop.name] = relative_errors(stop.matrix, choices[stop.name], Hessian(stop.inputs[0]).costs)
            return stop.matrix

        through_layer(config, tensors, number, states, visit)
        return states, results

    def down(number: int, gradients: Tensor) -> tuple[Tensor, Results]:
        errors = journal.read(f"errors.{number}")
        gradients, weights = _back_through(config, tensors, number, errors["inputs"], gradients)
        return gradients, {name: errors[name] * each for name, each in weights.items() if name in choices}

    last = journal.walk("errors", "Measuring errors", layers, lambda: tensors[EMBEDDING][tokens].float()[None], up)
    head = journal.once("head", lambda: _at_head(config, tensors, last[0, :_TRACED], choices))
    first = journal.walk("losses", "Weighing errors", layers[::-1], lambda: head["gradients"], down)
    table = tensors[EMBEDDING]
    weight = (first.square().mean(-1) * table[traced].float().square().sum(-1)).sum()
    losses = {name: each for number in layers for name, each in journal.read(f"losses.{number}").items()}
    losses["embed_tokens"] = relative_errors(table, choices["embed_tokens"]) * weight
    losses[_head(config)] = losses.get(_head(config), 0) + head["losses"]
    return {name: each / (2 * traced.numel()) for name, each in losses.items()}


def _head(config: ModelConfig) -> str:
    return "embed_tokens" if config.tie_word_embeddings else "lm_head"


def _at_head(config: ModelConfig, tensors: Tensors, last: Tensor, choices: Choices) -> Results:
    """The gradients of the last layer's outputs, and the head's own losses."""
    head, random, gradients = tensors[HEAD].float(), torch.Generator().manual_seed(0), []
    energies, costs, weight = torch.linalg.vector_norm(head, dim=1).square(), torch.zeros(head.shape[1]), 0.0
    for passage in last:
        with torch.enable_grad():
            states = Network(config, tensors).norm(FINAL_NORM, x := passage.clone().requires_grad_())
        chances = (states @ head.T).softmax(1)
        drawn = torch.multinomial(chances, 1, generator=random)[:, 0]
        gradients += torch.autograd.grad(states, x, chances @ head - head[drawn])
        costs, weight = costs + states.square().mean(0) / len(last), weight + (chances * (1 - chances) @ energies).sum()
    return {
        "gradients": torch.stack(gradients),
        "losses": relative_errors(head, choices[_head(config)], costs) * weight,
    }


def _back_through(
    config: ModelConfig, tensors: Tensors, number: int, inputs: Tensor, gradients: Tensor
) -> tuple[Tensor, Results]:
    """The inputs' gradients, and for each Linear the sum of its rows' squared gradients times their squared weights."""
    linears = {
        f"model.layers.{number}.{part}": f"layers.{number}.{kind}"
        for kind, each in projections(asdict(config)).items()
        for part in each.rows
    }
    matrices, outputs = {name: tensors[f"{name}.weight"].float() for name in linears}, dict[str, Tensor]()
    weights, before = dict.fromkeys(linears.values(), torch.zeros(())), []

    def product(name: str, x: Tensor) -> Tensor:
        outputs[name] = x @ matrices[name].T
        return outputs[name]

    for passage, after in zip(inputs, gradients, strict=True):
        outputs.clear()  # A passage may leave an expert unused.
        with torch.enable_grad():
            y = Network(config, tensors, product).layer(number, x := passage[None].clone().requires_grad_())
        first, *others = torch.autograd.grad(y, [x, *outputs.values()], after[None])
        before.append(first)
        for name, each in zip(outputs, others, strict=True):
            added = each.square().flatten(0, -2).sum(0) @ matrices[name].square().sum(1)
            weights[linears[name]] = weights[linears[name]] + added
    return torch.cat(before), weights
