"""`calibrated_thresholds.json`, as SCAP writes it. Reading one needs no torch, so a refusal is quick."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from aot.methods.sparse.targets import Targets
from runtime.format.layout import MOE_BLOCK, is_router
from runtime.format.manifest import rules_file
from runtime.format.sparsity import KINDS, Thresholds, kind_of
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError
from runtime.system.files import check_size, parse_json, read_text, write_whole

FORMAT_VERSION = 1  # In SCAP's files every key is a layer, so only a later version will state its number.
MOST_BYTES = 10_000_000
_LARGEST = 1e30  # Sums of such numbers still fit f32.
_REMAKE = "Correct it, or make the file with `ingot calibrate`."


class Rule(NamedTuple):
    mode: float
    threshold: float


KEEP_ALL = Rule(0, -1)
Rules = dict[str, Rule]  # By projection, as in `model.layers.0.mlp.up_proj`.


@dataclass(frozen=True)
class ThresholdsFile:
    path: Path
    text: str
    rules: Rules

    @staticmethod
    def read(path: Path) -> "ThresholdsFile":
        path = rules_file(path)
        if not path.is_file():
            raise IngotError(f"There is no file {path}. `ingot calibrate` makes thresholds.")
        check_size(path, MOST_BYTES, "so it is not a file of thresholds.")
        entries = _parsed(text := read_text(path), path)
        version = entries.pop("format_version", FORMAT_VERSION) if isinstance(entries, dict) else FORMAT_VERSION
        if version != FORMAT_VERSION:
            raise IngotError(f"{path} has format {version!r:.40}, not {FORMAT_VERSION}. Upgrade Ingot.")
        if not (isinstance(entries, dict) and entries):
            raise IngotError(f"{path} must hold a JSON object that names at least one layer. {_REMAKE}")
        return ThresholdsFile(path, text, {name: _rule(name, each, path) for name, each in entries.items()})

    def check(self, spec: ModelSpec, model: str) -> None:
        matrices = spec.projection_shapes
        if router := next((name for name in self.rules if name in matrices and is_router(name)), None):
            raise IngotError(f"{self.path} names {router}, a router, whose inputs are never pruned. Remove that entry.")
        if missing := [name for name in self.rules if name not in matrices]:
            raise IngotError(
                f"{self.path} names {missing[0]!r:.100}, which {model} does not have: its projections run from"
                f" {next(iter(matrices))} to {list(matrices)[-1]}. Calibrate this model with `ingot calibrate`."
            )

    def by_linear(self, spec: ModelSpec) -> dict[str, list[Rule]]:
        """For each of our matrices that has any rule, one for each of its projections."""
        found = {
            name: [self.rules.get(part, KEEP_ALL) for part in stage.projections]
            for name, stage in spec.matrices.items()
        }
        return {name: rules for name, rules in found.items() if any(each is not KEEP_ALL for each in rules)}


def extent(rules: Rules, spec: ModelSpec) -> Thresholds:
    """A token is taken to reach each expert equally often."""
    matrices, inputs, rows = spec.projection_shapes, dict[str, float](), dict[str, int]()
    for name in rules:
        rows[kind_of(name)], width = matrices[name]
        reached = width * spec.moe.top_k / spec.moe.num_experts if spec.moe and MOE_BLOCK in name else width
        inputs[kind_of(name)] = inputs.get(kind_of(name), 0) + reached
    return Thresholds({kind: inputs[kind] for kind in KINDS if kind in inputs}, rows)


def save(rules: Rules, targets: Targets, path: Path) -> None:
    entries = {}
    for name, rule in rules.items():
        method, sparsity = targets[kind_of(name)]
        entries[name] = {"module_name": name, "demode_method": method, **rule._asdict()}
        entries[name] |= {"target_sparsity": sparsity, "hook_type": "pre_hook"}
    write_whole(path, json.dumps(entries, indent=2) + "\n")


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


def _rule(name: str, fields: Any, path: Path) -> Rule:
    def refusal(fault: str) -> IngotError:
        return IngotError(f"In {path}, {name!r:.100} {fault}. {_REMAKE}")

    if not isinstance(fields, Mapping):
        raise refusal("must be an object with a mode and a threshold")
    if fields.get("hook_type", "pre_hook") != "pre_hook":
        raise refusal(f"has the hook_type {fields['hook_type']!r:.40}, but only inputs (pre_hook) can be pruned")
    if fields.get("module_name", name) != name:
        raise refusal(f"has the module_name of another layer, {fields['module_name']!r:.100}")
    for key, lowest, kind in [("mode", -_LARGEST, "a finite number"), ("threshold", 0, "a finite number, 0 or more")]:
        if key not in fields:
            raise refusal(f"has no {key}")
        if type(value := fields[key]) not in (int, float) or not lowest <= value <= _LARGEST:
            raise refusal(f"has the {key} {value!r:.40}, which must be {kind}")
    return Rule(float(fields["mode"]), abs(float(fields["threshold"])))  # Kernels would take -0.0 for a negative one.
