"""Reads and writes SCAP's `calibrated_thresholds.json`. Reading it needs no torch, so a refusal is quick."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from aot.methods.sparse.targets import Targets
from runtime.format.layout import MOE_BLOCK, is_router
from runtime.format.manifest import rules_file
from runtime.format.sparsity import KINDS, Thresholds, kind_of
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError
from runtime.system.files import BadFile, check_size, parse_json, read_text, write_output

FORMAT_VERSION = 1  # In SCAP's files every key is a layer, so only a later version will state its number.
_MAX_BYTES = 10_000_000
_REMAKE = "Correct it, or make the file with `ingot calibrate`."


class ThresholdRule(NamedTuple):
    mode: float
    threshold: float


KEEP_ALL = ThresholdRule(0, -1)
Rules = dict[str, ThresholdRule]  # By projection, as in `model.layers.0.mlp.up_proj`.


@dataclass(frozen=True)
class ThresholdsFile:
    path: Path
    text: str
    rules: Rules

    @staticmethod
    def read(path: Path) -> "ThresholdsFile":
        from aot.methods.schemas import ThresholdFields
        from runtime.system.validation import validate

        path = rules_file(path)
        if not path.is_file():
            raise IngotError(f"There is no file {path}. `ingot calibrate` makes thresholds.")
        check_size(path, _MAX_BYTES, "so it is not a file of thresholds.")
        text = read_text(path)
        entries = _parsed(text, path)
        version = entries.pop("format_version", FORMAT_VERSION) if isinstance(entries, dict) else FORMAT_VERSION
        if version != FORMAT_VERSION:
            raise IngotError(f"{path} has format {version!r:.40}, not {FORMAT_VERSION}. Upgrade Ingot.")
        if not (isinstance(entries, dict) and entries):
            raise IngotError(f"{path} must hold a JSON object that names at least one layer. {_REMAKE}")
        rules = Rules()
        for name, fields in validate(dict[str, ThresholdFields], entries, str(path), _REMAKE).items():
            if (other := entries[name].get("module_name", name)) != name:
                raise BadFile(f"In {path}, {name!r} has the module_name of another layer, {other!r:.100}. {_REMAKE}")
            rules[name] = ThresholdRule(fields.mode, abs(fields.threshold))  # Kernels take -0.0 for negative.
        return ThresholdsFile(path, text, rules)

    def check(self, spec: ModelSpec, model: str) -> None:
        matrices = spec.projection_shapes
        if router := next((name for name in self.rules if name in matrices and is_router(name)), None):
            raise IngotError(f"{self.path} names {router}, a router, whose inputs are never pruned. Remove that entry.")
        if other := next((name for name in self.rules if name in matrices and kind_of(name) not in KINDS), None):
            raise IngotError(f"{self.path} names {other}, whose inputs are never pruned. Remove that entry.")
        if missing := [name for name in self.rules if name not in matrices]:
            raise IngotError(
                f"{self.path} names {missing[0]!r:.100}, which {model} does not have: its projections run from"
                f" {next(iter(matrices))} to {list(matrices)[-1]}. Calibrate this model with `ingot calibrate`."
            )

    def by_linear(self, spec: ModelSpec) -> dict[str, list[ThresholdRule]]:
        """Return, for each fused matrix that has any rule, a rule for each of its projections."""
        return {
            name: [self.rules.get(part, KEEP_ALL) for part in stage.projections]
            for name, stage in spec.matrices.items()
            if any(part in self.rules for part in stage.projections)
        }


def pruned_inputs(rules: Rules, spec: ModelSpec) -> Thresholds:
    """Return, for each kind of projection, a token's prunable inputs. Experts count as equally likely."""
    inputs, weights = dict[str, float](), dict[str, float]()
    for name in rules:
        kind = kind_of(name)
        rows, width = spec.projection_shapes[name]
        reached = width * spec.moe.top_k / spec.moe.num_experts if spec.moe and MOE_BLOCK in name else width
        inputs[kind] = inputs.get(kind, 0) + reached
        weights[kind] = weights.get(kind, 0) + reached * rows
    mean_rows = {kind: round(weights[kind] / count) for kind, count in inputs.items()}
    return Thresholds({kind: inputs[kind] for kind in KINDS if kind in inputs}, mean_rows)


def save(rules: Rules, targets: Targets, path: Path) -> None:
    entries = {}
    for name, rule in rules.items():
        method, sparsity = targets[kind_of(name)]
        entries[name] = {"module_name": name, "demode_method": method, **rule._asdict()}
        entries[name] |= {"target_sparsity": sparsity, "hook_type": "pre_hook"}
    write_output(path, json.dumps(entries, indent=2) + "\n")


def _parsed(text: str, path: Path) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
            raise IngotError(f"{path} gives {twice[0]!r:.100} twice. Keep one.")
        return dict(pairs)

    try:
        return parse_json(text, object_pairs_hook=once_each)
    except ValueError as error:
        fault = "holds a number of thousands of digits" if "digits" in str(error) else f"is not valid JSON ({error})"
        raise IngotError(f"{path} {fault}. {_REMAKE}") from error
