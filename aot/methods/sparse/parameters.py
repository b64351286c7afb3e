"""Writes a build's rules, and the constants that their modes fold into. They have a file of their own, so that other
thresholds for the same Linears need neither new weights nor a new module.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from aot.methods.sparse.thresholds import KEEP_ALL, Rule
from aot.model import archive
from aot.model.decoder import Model
from aot.model.linears import SparseLinear


def write_rules(
    model: Model, rules: dict[str, list[Rule]], skipping: Sequence[Sequence[float]], weights: Path, path: Path
) -> None:
    """`skipping` has each layer's rule for its experts, or is empty."""
    tensors = {
        f"layers.{number}.rules": torch.tensor(each, dtype=torch.float32) for number, each in enumerate(skipping)
    }
    for name, linear in model.named_modules():
        if isinstance(linear, SparseLinear):
            own = [rules.get(each, [KEEP_ALL] * len(linear.panels.parts)) for each in linear.matrices(name)]
            tensors[f"{name}.rules"] = torch.tensor(own, dtype=torch.float32)
            tensors[f"{name}.constants"] = _constants(name, linear, own, weights)
    archive.write(tensors, tensors.items(), path)


def _constants(name: str, linear: SparseLinear, rules: list[list[Rule]], weights: Path) -> Tensor:
    """For each of its matrices. They are from the weights as stored, so that a pruned input acts as its mode would."""
    constants = torch.zeros(len(rules), linear.panels.rows)
    for number, own in enumerate(rules):
        if any(each.mode for each in own):
            stored = archive.Mapped(weights).read(dict(linear.named_buffers(name)))
            parts = {key: each.view(len(rules), -1)[number] for key, each in stored.items()}
            matrices = linear.panels.matrices(parts[f"{name}.weight"], parts.get(f"{name}.scales"))
            constants[number] = torch.cat([each.sum(0) * own[part].mode for part, each in matrices])
    return constants
