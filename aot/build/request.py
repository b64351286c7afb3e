"""The options of an export. They name its build without the network or torch, so a cache hit is quick."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

from aot.cache import keys, store
from aot.cache.store import BUILDS
from aot.catalog import Row
from aot.methods.experts.allocation import ExpertBudget, layer_budget
from aot.methods.experts.pruning import PruningFile
from aot.methods.sparse.thresholds import ThresholdRule, ThresholdsFile
from aot.targets import Target
from runtime.format.manifest import WEIGHTS_FILES, weight_format
from runtime.format.spec import ModelSpec
from runtime.format.split import Layers, Placement, read_placement

AUTO, BUILTIN = "auto", "builtin"
_REVISION_DIGITS = 10


@dataclass(frozen=True)
class SplitRequest:
    targets: tuple[Target, ...]  # Of each range of layers.
    cpu: Target
    layers: str | None  # As the options give them.
    experts: str | None

    def placement(self, spec: ModelSpec, name: str) -> Placement:
        backend = ",".join(each.backend for each in self.targets)
        return read_placement(backend, self.layers, self.experts, layers_of(spec), name)

    def shard_targets(self, placement: Placement) -> list[Target]:
        return placement.of_shards(self.targets, self.cpu)


def layers_of(spec: ModelSpec) -> Layers:
    sources = [each.kv_source for each in spec.attentions.values() if each.kv_source is not None]
    return Layers(len(spec.layers), len(spec.moe_layers), min(sources, default=len(spec.layers) - 1))


@dataclass(frozen=True)
class ExportRequest:
    row: Row
    target: Target
    quantization: str
    precision: str
    random_weights: bool
    artifacts: Path
    weights_file: str = WEIGHTS_FILES["irpa"]
    tenants: int = 0
    draft: str | None = None  # As `find_draft` gives it.
    thresholds: ThresholdsFile | None = None
    calibration: str | None = None  # An absolute path, AUTO or BUILTIN.
    is_mix: bool = False  # Whether int4 is the default mix, in which some matrices are wider.
    bits: float | None = None
    expert_bits: float | None = None
    expert_allocation: str | None = None  # An absolute path.
    expert_rule: str | None = None
    pruning: PruningFile | None = None
    kv_cache: str | None = None  # int8, or else it has the precision.
    default_draft: str | None = None  # What `draft` is unless the user says otherwise.
    may_drop_draft: bool = False  # If it cannot be had.
    split: SplitRequest | None = None  # With one, `target` is the first range's.

    @property
    def targets(self) -> tuple[Target, ...]:
        """That of each range of layers."""
        return self.split.targets if self.split else (self.target,)

    def with_targets(self, targets: Sequence[Target]) -> "ExportRequest":
        return replace(self, target=targets[0], split=self.split and replace(self.split, targets=tuple(targets)))

    def whole(self, target: Target) -> "ExportRequest":
        """Return the same request for one device."""
        return replace(self, target=target, split=None)

    @property
    def uses_gptq(self) -> bool:
        return self.calibration not in (None, BUILTIN)

    @property
    def sets_expert_bits(self) -> bool:
        return bool(self.expert_bits or self.expert_allocation)

    def expert_budget(self, spec: ModelSpec) -> ExpertBudget | None:
        rule = self.expert_rule or "error"
        return layer_budget(self.expert_bits, spec.moe.num_experts, rule) if self.expert_bits and spec.moe else None

    def rules(self, spec: ModelSpec) -> dict[str, list[ThresholdRule]]:
        """Return the sparsity rules by Linear. Only the Linears' names shape the weights and the module."""
        return self.thresholds.by_linear(spec) if self.thresholds else {}

    def build_folder(self, revision: str | None) -> Path:
        return self.artifacts / BUILDS / (f"{self.stem}-{revision[:_REVISION_DIGITS]}" if revision else self.stem)

    def cached_folder(self) -> Path | None:
        """Return where a cached build would be: for a hub model, at the last revision downloaded, or else built."""
        if self.row.is_local:
            return self.build_folder(None)
        with suppress(OSError, ValueError):
            return self.build_folder((store.download_folder(self.row.model) / "refs" / "main").read_text().strip())
        built = (self.artifacts / BUILDS).glob(f"{self.stem}-{'?' * _REVISION_DIGITS}")
        return max(built, key=lambda folder: folder.stat().st_mtime, default=None)

    @cached_property
    def stem(self) -> str:
        """The build's name without its revision. Its key covers every option and the state of every local input."""
        options = {each.name: getattr(self, each.name) for each in fields(self)}
        del options["artifacts"], options["may_drop_draft"]
        options |= {name: options[name].text for name in ("thresholds", "pruning") if options[name]}
        inputs = (self.row.hf_model_name, self.draft, self.calibration, self.expert_allocation)
        states = [keys.input_state(Path(each)) for each in inputs if each and Path(each).is_absolute()]
        name = re.sub(r"[^\w.-]+", "_", Path(self.row.name or self.row.hf_model_name).name[:80], flags=re.ASCII)
        weights = weight_format(self.quantization, self.precision)
        key = keys.key(options, states, keys.builder_version())
        return f"{name}-{weights}-{self.target.backend}-{self.target.name}{'-split' * bool(self.split)}-{key}"
