"""Writes a build's rules, and the constants that their modes fold into. They have a file of their own, so that other
thresholds for the same Linears need neither new weights nor a new module.
"""

from pathlib import Path

import torch

from aot import archive
from aot.model import Model, SparseLinear
from aot.sparse.thresholds import Rule


def write_rules(model: Model, rules: dict[str, list[Rule]], weights: Path, path: Path) -> None:
    """A constant is from the weights as they are stored, so that a pruned input acts exactly as its mode would."""
    tensors = {}
    for name, own in rules.items():
        linear = model.get_submodule(name)
        assert isinstance(linear, SparseLinear)
        tensors[f"{name}.rules"], constants = torch.tensor(own, dtype=torch.float32), torch.zeros(linear.panels.rows)
        if any(each.mode for each in own):
            stored = archive.Mapped(weights).read(dict(linear.named_buffers(name)))
            matrices = linear.panels.matrices(stored[f"{name}.weight"], stored.get(f"{name}.scales"))
            constants = torch.cat([each.sum(0) * own[part].mode for part, each in matrices])
        tensors[f"{name}.constants"] = constants
    archive.write(tensors, tensors.items(), path)
