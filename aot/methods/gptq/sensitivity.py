"""Estimates each Linear's sensitivity: the KL that it would add in each format.

A row adds half its output's squared error, times the mean squared gradient that reaches that output from a token which
the model itself samples. A forward pass over the layers finds the errors, and a backward pass the gradients.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from aot.methods.gptq.layers import LinearInputs, through_layer
from aot.methods.gptq.rounding import Hessian
from aot.methods.saving import Results, ResumeState
from aot.model.forward import run_layer
from aot.model.reference import ReferenceModel, Tensors, capped
from aot.quant.formats import Format
from aot.quant.matrices import padded
from aot.quant.quantize import quantize
from aot.quant.scaling import Scaling
from runtime.format.layout import EMBEDDING, GROUP, HEAD, round_up
from runtime.format.spec import ModelSpec

Choices = Mapping[str, Sequence[Format]]  # By the name of a matrix, or of each projection if those may differ.

_GRADIENT_PASSAGES = 8
_SAMPLED_ROWS = 256


def relative_errors(matrix: Tensor, formats: Sequence[Format], scaling: Scaling | None = None) -> Tensor:
    """Return, for each format, the squared output error of a row of norm 1. Without a scaling, inputs have size 1."""
    width = round_up(matrix.shape[1], GROUP)
    rows = matrix[:: -(-len(matrix) // _SAMPLED_ROWS) | 1].float()  # An odd stride takes both gate and up rows.
    rows = padded(rows, len(rows), width)
    scales, costs = scaling or (torch.ones(width), padded(torch.ones(matrix.shape[1]), width))
    stored = rows / scales
    errors = ((quantize(stored, each, costs / costs.mean()).dequantize() - stored).square() @ costs for each in formats)
    return torch.stack([each.sum() for each in errors]) / rows.square().sum().clamp(min=1e-30)


def sensitivities(
    spec: ModelSpec,
    tensors: Tensors,
    tokens: Tensor,
    choices: Choices,
    scalings: Mapping[str, Scaling],
    state: ResumeState,
) -> Results:
    """Return a KL for each of the choices."""
    layers = range(len(spec.layers))
    model = ReferenceModel(spec, tensors)
    head_name = "embed_tokens" if spec.tie_word_embeddings else "lm_head"

    def forward(number: int, states: Tensor) -> tuple[Tensor, Results]:
        results = {"inputs": states[0, :_GRADIENT_PASSAGES].clone()}

        def measure(linear: LinearInputs) -> Tensor:
            scales, projections = scalings[linear.name].input_scales, spec.matrices[linear.name].projections
            scaling = Scaling(scales, Hessian(linear.inputs[0], scales).costs)
            apart = dict(zip(projections, linear.matrix.split([*projections.values()]), strict=True))
            for name, matrix in ({linear.name: linear.matrix} if linear.name in choices else apart).items():
                results[name] = relative_errors(matrix, choices[name], scaling)
            return linear.matrix

        through_layer(model, number, states, measure)
        return states, results

    def backward(number: int, gradients: Tensor) -> tuple[Tensor, Results]:
        errors = state.read(f"errors.{number}")
        gradients, weights = _backward_layer(model, number, errors["inputs"], gradients)
        return gradients, {name: errors[name] * each for name, each in weights.items() if name in choices}

    last = state.by_layer("errors", "Measuring errors", layers, lambda: model.embed(tokens)[None], forward)
    head_scales = scalings[head_name].input_scales
    head = state.cached(
        "head", lambda: _backward_head(model, last[0, :_GRADIENT_PASSAGES], choices[head_name], head_scales)
    )
    first = state.by_layer("losses", "Weighing errors", layers[::-1], lambda: head["gradients"], backward)
    traced = tokens[:_GRADIENT_PASSAGES]
    weight = (first.square().mean(-1) * model.embed(traced).square().sum(-1)).sum()
    losses = {name: each for number in layers for name, each in state.read(f"losses.{number}").items()}
    if_tied = Scaling(head_scales, head_scales.square()) if spec.tie_word_embeddings else None
    losses["embed_tokens"] = relative_errors(tensors[EMBEDDING], choices["embed_tokens"], if_tied) * weight
    losses[head_name] = losses.get(head_name, 0) + head["losses"]
    return {name: each / (2 * traced.numel()) for name, each in losses.items()}


def _backward_head(model: ReferenceModel, last: Tensor, formats: Sequence[Format], scales: Tensor) -> Results:
    """Return the gradients of the last layer's outputs, and the head's own losses."""
    head = model.tensors[HEAD].float()
    energies = torch.linalg.vector_norm(head, dim=1).square()
    generator = torch.Generator().manual_seed(0)
    gradients, costs, weight = list[Tensor](), torch.zeros(head.shape[1]), torch.zeros(())
    for passage in last:
        x = passage.clone().requires_grad_()
        with torch.enable_grad():
            states = model.final_norm(x)
        probabilities = capped(model.spec, states @ head.T).softmax(1)
        sampled = torch.multinomial(probabilities, 1, generator=generator)[:, 0]
        gradients += torch.autograd.grad(states, x, probabilities @ head - head[sampled])
        costs += states.square().mean(0) / len(last)
        weight += (probabilities * (1 - probabilities) @ energies).sum()
    scaling = Scaling(scales, padded(costs, len(scales)) * scales.square())
    return {"gradients": torch.stack(gradients), "losses": relative_errors(head, formats, scaling) * weight}


def _backward_layer(model: ReferenceModel, number: int, inputs: Tensor, gradients: Tensor) -> tuple[Tensor, Results]:
    """Return the inputs' gradients, and each matrix's and projection's sum of squared gradient times squared norm."""
    stages = model.spec.stages[number]
    linears = [each for stage in stages for stack in stage.linears.values() for each in stack]
    linear_of = {projection: linear.name for linear in linears for projection in linear.projections}
    matrices = {name: model.tensors[f"{name}.weight"].float() for name in linear_of}
    weights = {name: torch.zeros(()) for name in (*linear_of, *linear_of.values())}
    outputs, before = dict[str, Tensor](), []

    def matmul(name: str, x: Tensor) -> Tensor:
        outputs[name] = x @ matrices[name].T
        return outputs[name]

    for passage, after in zip(inputs, gradients, strict=True):
        outputs.clear()  # A passage may leave an expert unused.
        with torch.enable_grad():
            x = passage[None].clone().requires_grad_()
            y = run_layer(stages, ReferenceModel(model.spec, model.tensors, matmul), x)
        first, *others = torch.autograd.grad(y, [x, *outputs.values()], after[None])
        before.append(first)
        for name, each in zip(outputs, others, strict=True):
            weight = each.square().flatten(0, -2).sum(0) @ matrices[name].square().sum(1)
            weights[name] += weight
            weights[linear_of[name]] += weight
    return torch.cat(before), weights
