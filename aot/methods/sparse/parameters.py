"""Writes rules and their folded constants to a separate file, so new values need no new weights or module."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from aot.methods.sparse.thresholds import KEEP_ALL, ThresholdRule
from aot.model import archive
from aot.model.decoder import Model
from aot.model.linears import SparseLinear


def write_rules(
    model: Model, rules: dict[str, list[ThresholdRule]], skipping: Sequence[Sequence[float]], weights: Path, path: Path
) -> None:
    """Write each Linear's rules, and `skipping`, which has a rule for each layer with experts, or is empty."""
    by_layer = zip(model.spec.moe_layers, skipping, strict=False)
    tensors = {f"layers.{at}.rules": torch.tensor(each, dtype=torch.float32) for at, each in by_layer}
    for name, linear in model.named_modules():
        if isinstance(linear, SparseLinear):
            matrix_rules = [rules.get(each, [KEEP_ALL] * len(linear.panels.parts)) for each in linear.matrices(name)]
            tensors[f"{name}.rules"] = torch.tensor(matrix_rules, dtype=torch.float32)
            tensors[f"{name}.constants"] = _constants(name, linear, matrix_rules, weights)
    archive.write(tensors, tensors.items(), path)


def _constants(name: str, linear: SparseLinear, rules: list[list[ThresholdRule]], weights: Path) -> Tensor:
    """Return `mode * sum(weights)` for each row, from the stored weights, so that a pruned input acts as its mode."""
    constants = torch.zeros(len(rules), linear.panels.rows)
    for number, matrix_rules in enumerate(rules):
        if any(each.mode for each in matrix_rules):
            stored = archive.Mapped(weights).read(dict(linear.named_buffers(name)))
            parts = {key: each.view(len(rules), -1)[number] for key, each in stored.items()}
            matrices = linear.panels.matrices(parts[f"{name}.weight"], parts.get(f"{name}.scales"))
            gains = parts.get(f"{name}.input_scales", torch.ones(linear.panels.width))
            constants[number] = torch.cat([gains @ each * matrix_rules[part].mode for part, each in matrices])
    return constants
