"""`expert_pruning.json`: when each layer skips an expert. Reading one needs no torch, so a refusal is quick."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from runtime.format.manifest import PRUNING_FILE, rules_file
from runtime.format.sparsity import Skipping
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError
from runtime.system.files import check_size, read_json, read_text, write_whole

FORMAT_VERSION = 1
MOST_BYTES = 1_000_000
PROTECTED_TOKENS = 4  # The attention sinks.
LARGEST = 1e30
_REMAKE = "Correct it, or make the file with `ingot experts calibrate`."


class Rule(NamedTuple):
    ratio: float  # An expert is skipped if its weight is under this share of the first one's,
    magnitude: float = LARGEST  # and the L1 norm of the token's input is under this.


@dataclass(frozen=True)
class PruningFile:
    path: Path
    text: str
    rules: list[Rule]  # For each layer.
    protected_tokens: int

    @staticmethod
    def read(path: Path) -> "PruningFile":
        if not (path := rules_file(path, PRUNING_FILE)).is_file():
            raise IngotError(f"There is no file {path}. `ingot experts calibrate MODEL` makes {PRUNING_FILE}.")
        check_size(path, MOST_BYTES, f"so it is not {PRUNING_FILE}. {_REMAKE}")
        fields = read_json(path)
        if (version := fields.pop("format_version", None)) != FORMAT_VERSION:
            raise IngotError(f"{path} has format {version!r:.40}, not {FORMAT_VERSION}. Correct it, or upgrade Ingot.")
        layers, protected = fields.pop("layers", None), fields.pop("protected_tokens", PROTECTED_TOKENS)
        if fields:
            raise IngotError(f"{path} has the unknown field {min(fields)!r:.40}. {_REMAKE}")
        if type(protected) not in (int, float) or not 0 <= protected < 2**31 or protected % 1:
            raise IngotError(f"In {path}, protected_tokens must be a whole number, 0 or more. {_REMAKE}")
        if not isinstance(layers, list):
            raise IngotError(f"In {path}, layers must be a list with an entry for each layer. {_REMAKE}")
        return PruningFile(path, read_text(path), [_rule(*each, path) for each in enumerate(layers)], int(protected))

    def check(self, spec: ModelSpec, model: str) -> None:
        check_prunable(spec, model)
        if len(self.rules) != len(spec.layers):
            raise IngotError(f"{self.path} has {len(self.rules)} layers, and {model} {len(spec.layers)}. {_REMAKE}")

    def skipping(self, spec: ModelSpec) -> Skipping:
        return Skipping(self.protected_tokens, spec.experts_per_token)


def check_prunable(spec: ModelSpec, model: str) -> None:
    if not spec.moe or spec.moe.top_k < 2:
        raise IngotError(f"{model} has no second expert to skip. Use a Mixtral, or --thresholds for a dense model.")


def _rule(number: int, fields: Any, path: Path) -> Rule:
    if not isinstance(fields, dict) or "ratio" not in fields or fields.keys() - Rule._fields:
        raise IngotError(f"In {path}, layer {number} must be an object with a ratio, and maybe a magnitude. {_REMAKE}")
    for name, value in fields.items():
        most = 1 if name == "ratio" else LARGEST
        if type(value) not in (int, float) or not 0 <= value <= most:
            raise IngotError(f"In {path}, the {name} of layer {number} must be a number from 0 to {most:g}. {_REMAKE}")
    return Rule(**{name: float(value) for name, value in fields.items()})


def save(rules: list[Rule], path: Path) -> None:
    layers = [each._asdict() if each.ratio else {"ratio": 0} for each in rules]
    fields = {"format_version": FORMAT_VERSION, "protected_tokens": PROTECTED_TOKENS, "layers": layers}
    write_whole(path, json.dumps(fields, indent=2) + "\n")
