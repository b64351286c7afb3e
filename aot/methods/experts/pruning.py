"""`expert_pruning.json`: when each layer skips an expert. Reading it needs no torch, so a refusal is quick."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runtime.format.manifest import PRUNING_FILE, rules_file
from runtime.format.sparsity import Skipping
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError
from runtime.system.files import check_size, read_json, read_text, write_output

FORMAT_VERSION = 1
_MAX_BYTES = 1_000_000
PROTECTED_TOKENS = 4  # The attention sinks.
ANY_MAGNITUDE = 1e30
_REMAKE = "Correct it, or make the file with `ingot experts calibrate`."


class SkipRule(NamedTuple):
    ratio: float  # An expert is skipped if its weight is under this share of the first one's,
    magnitude: float = ANY_MAGNITUDE  # and the L1 norm of the token's input is under this.


@dataclass(frozen=True)
class PruningFile:
    path: Path
    text: str
    rules: list[SkipRule]  # For each layer.
    protected_tokens: int

    @staticmethod
    def read(path: Path) -> "PruningFile":
        from aot.methods.schemas import PruningFields
        from runtime.system.validation import validate

        path = rules_file(path, PRUNING_FILE)
        if not path.is_file():
            raise IngotError(f"There is no file {path}. `ingot experts calibrate MODEL` makes {PRUNING_FILE}.")
        check_size(path, _MAX_BYTES, f"so it is not {PRUNING_FILE}. {_REMAKE}")
        fields = read_json(path)
        if (version := fields.pop("format_version", None)) != FORMAT_VERSION:
            raise IngotError(f"{path} has format {version!r:.40}, not {FORMAT_VERSION}. Correct it, or upgrade Ingot.")
        valid = validate(PruningFields, {"protected_tokens": PROTECTED_TOKENS} | fields, str(path), _REMAKE)
        rules = [SkipRule(each.ratio, each.magnitude) for each in valid.layers]
        return PruningFile(path, read_text(path), rules, valid.protected_tokens)

    def check(self, spec: ModelSpec, model: str) -> None:
        check_prunable(spec, model)
        if len(self.rules) != (count := len(spec.moe_layers)):
            raise IngotError(f"{self.path} has {len(self.rules)} layers, and {model} {count}. {_REMAKE}")

    def skipping(self, spec: ModelSpec) -> Skipping:
        return Skipping(self.protected_tokens, spec.experts_per_token)


def check_prunable(spec: ModelSpec, model: str) -> None:
    if not spec.moe or spec.moe.top_k < 2:
        raise IngotError(
            f"{model} has no second expert to skip. Use a model with experts, or --thresholds for a dense model."
        )


def save(rules: list[SkipRule], path: Path) -> None:
    layers = [each._asdict() if each.ratio else {"ratio": 0} for each in rules]
    fields = {"format_version": FORMAT_VERSION, "protected_tokens": PROTECTED_TOKENS, "layers": layers}
    write_output(path, json.dumps(fields, indent=2) + "\n")
