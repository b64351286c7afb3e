"""Estimates the KL that each Linear would add in each format.

A row adds half its output's squared error, times the mean squared gradient that reaches that output from a token which
the model itself draws. A pass up the layers finds the errors, and one back down the gradients.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from aot.methods.gptq.journal import Journal, Results
from aot.methods.gptq.layers import LinearInputs, through_layer
from aot.methods.gptq.rounding import Hessian
from aot.model.forward import run_layer
from aot.model.reference import ReferenceModel, Tensors
from aot.quant.formats import Format
from aot.quant.matrices import padded
from aot.quant.quantize import quantize
from runtime.format.layout import EMBEDDING, GROUP, HEAD, round_up
from runtime.format.spec import ModelSpec

Choices = Mapping[str, Sequence[Format]]  # By the name of a Linear.

_TRACED = 8  # Passages that gradients are found for.
_SAMPLED_ROWS = 256


def relative_errors(matrix: Tensor, forms: Sequence[Format], costs: Tensor | None = None) -> Tensor:
    """For each format, the squared output error of a row whose squared weights sum to 1. `costs` are the inputs'."""
    rows, width = matrix[:: -(-len(matrix) // _SAMPLED_ROWS) | 1].float(), round_up(matrix.shape[1], GROUP)
    rows, costs = padded(rows, len(rows), width), padded(torch.ones(matrix.shape[1]) if costs is None else costs, width)
    errors = ((quantize(rows, each, costs / costs.mean()).matrix() - rows).square() @ costs for each in forms)
    return torch.stack([each.sum() for each in errors]) / rows.square().sum().clamp(min=1e-30)


def survey(spec: ModelSpec, tensors: Tensors, tokens: Tensor, choices: Choices, journal: Journal) -> Results:
    """For each Linear, a KL for each of its choices."""
    layers, traced = range(len(spec.layers)), tokens[:_TRACED]
    model = ReferenceModel(spec, tensors)

    def up(number: int, states: Tensor) -> tuple[Tensor, Results]:
        results = {"inputs": states[0, :_TRACED].clone()}

        def measure(linear: LinearInputs) -> Tensor:
            costs = Hessian(linear.inputs[0]).costs
            results[linear.name] = relative_errors(linear.matrix, choices[linear.name], costs)
            return linear.matrix

        through_layer(model, number, states, measure)
        return states, results

    def down(number: int, gradients: Tensor) -> tuple[Tensor, Results]:
        errors = journal.read(f"errors.{number}")
        gradients, weights = _back_through(spec, tensors, number, errors["inputs"], gradients)
        return gradients, {name: errors[name] * each for name, each in weights.items() if name in choices}

    last = journal.walk("errors", "Measuring errors", layers, lambda: model.embed(tokens)[None], up)
    head = journal.once("head", lambda: _at_head(spec, tensors, last[0, :_TRACED], choices))
    first = journal.walk("losses", "Weighing errors", layers[::-1], lambda: head["gradients"], down)
    table = tensors[EMBEDDING]
    weight = (first.square().mean(-1) * model.embed(traced).square().sum(-1)).sum()
    losses = {name: each for number in layers for name, each in journal.read(f"losses.{number}").items()}
    losses["embed_tokens"] = relative_errors(table, choices["embed_tokens"]) * weight
    losses[_head(spec)] = losses.get(_head(spec), 0) + head["losses"]
    return {name: each / (2 * traced.numel()) for name, each in losses.items()}


def _head(spec: ModelSpec) -> str:
    return "embed_tokens" if spec.tie_word_embeddings else "lm_head"


def _at_head(spec: ModelSpec, tensors: Tensors, last: Tensor, choices: Choices) -> Results:
    """The gradients of the last layer's outputs, and the head's own losses."""
    head, random, gradients = tensors[HEAD].float(), torch.Generator().manual_seed(0), []
    energies, costs, weight = torch.linalg.vector_norm(head, dim=1).square(), torch.zeros(head.shape[1]), 0.0
    for passage in last:
        with torch.enable_grad():
            states = ReferenceModel(spec, tensors).final_norm(x := passage.clone().requires_grad_())
        chances = (states @ head.T).softmax(1)
        drawn = torch.multinomial(chances, 1, generator=random)[:, 0]
        gradients += torch.autograd.grad(states, x, chances @ head - head[drawn])
        costs, weight = costs + states.square().mean(0) / len(last), weight + (chances * (1 - chances) @ energies).sum()
    return {
        "gradients": torch.stack(gradients),
        "losses": relative_errors(head, choices[_head(spec)], costs) * weight,
    }


def _back_through(
    spec: ModelSpec, tensors: Tensors, number: int, inputs: Tensor, gradients: Tensor
) -> tuple[Tensor, Results]:
    """The inputs' gradients, and for each Linear the sum of its rows' squared gradients times their squared weights."""
    stages = [each for stage in spec.stages[number] for linear in stage.linears.values() for each in linear]
    linears = {projection: stage.name for stage in stages for projection in stage.projections}
    matrices, outputs = {name: tensors[f"{name}.weight"].float() for name in linears}, dict[str, Tensor]()
    weights, before = dict.fromkeys(linears.values(), torch.zeros(())), []

    def product(name: str, x: Tensor) -> Tensor:
        outputs[name] = x @ matrices[name].T
        return outputs[name]

    for passage, after in zip(inputs, gradients, strict=True):
        outputs.clear()  # A passage may leave an expert unused.
        with torch.enable_grad():
            x = passage[None].clone().requires_grad_()
            y = run_layer(spec.stages[number], ReferenceModel(spec, tensors, product), x)
        first, *others = torch.autograd.grad(y, [x, *outputs.values()], after[None])
        before.append(first)
        for name, each in zip(outputs, others, strict=True):
            added = each.square().flatten(0, -2).sum(0) @ matrices[name].square().sum(1)
            weights[linears[name]] = weights[linears[name]] + added
    return torch.cat(before), weights
