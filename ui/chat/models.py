"""The models that a chat can pick from, and those that are loaded."""

import os
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from aot.cache import provenance, upkeep
from aot.cache.store import BUILDS, artifacts_folder
from aot.catalog import find_row, read_rows, short_name
from runtime import Engine, IngotError
from runtime.format.builds import QUANTIZATIONS, find_build, is_build
from runtime.format.delta_source import DeltaSource, locate
from runtime.format.layout import MAX_TENANTS
from runtime.format.manifest import MIXED, Manifest
from runtime.system import hardware
from runtime.system.child import Watcher
from runtime.system.digests import file_state
from runtime.system.files import user_path

Options = Mapping[str, Any]


@dataclass(frozen=True)
class ModelChoice:
    model: str  # A MODEL, or the name of a cached build.
    device: str
    quantization: str


class ModelPool:
    """The engines that chats share. One is unloaded once no chat uses it and another has been loaded."""

    def __init__(self, model: str, export_options: Options, engine_options: Options, tenant: str | None = None) -> None:
        """A draft head, pruning, bits and calibration apply only to `model`. Deltas go with any build of it."""
        self.named_tenant = tenant
        self.tenants = list(engine_options.get("deltas") or ())
        self._export_options, self._engine_options = export_options, engine_options
        self.artifacts = artifacts_folder(export_options.get("artifacts"))
        device = engine_options.get("device") or export_options.get("backend") or "cpu"
        self.first = self._checked(ModelChoice(model, device, export_options.get("quantization") or "auto"))
        self._engines = WeakValueDictionary[Hashable, Engine]()  # By `_identity`.
        self._newest = WeakValueDictionary[ModelChoice, Engine]()
        self._latest: Engine | None = None
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        """Return the models to offer. A build of a hub model goes by that model's name, and a local one by its own."""
        rows = read_rows()
        built = [
            each.manifest.model if each.manifest.revision else each.folder.name
            for each in upkeep.builds(self.artifacts)
            if each.manifest and each.manifest.text.chat_template
        ]
        named = {row.hf_model_name for row in rows.values()}
        return list(dict.fromkeys([self.first.model, *rows, *(name for name in built if name not in named)]))

    def build_folder(self, model: str) -> Path | None:
        """Return the build's folder, if this names a build rather than a model."""
        places = (model, str(self.artifacts / BUILDS / model))
        return next((user_path(each) for each in places if is_build(each)), None)

    def resolve(self, choice: ModelChoice) -> ModelChoice:
        """Return the choice as it will be loaded. The first model keeps its spelling, however it is typed."""
        choice = self._checked(choice)
        is_first = self._referent(choice.model) == self._referent(self.first.model)
        return replace(choice, model=self.first.model) if is_first else choice

    def _referent(self, model: str) -> object:
        """Return what a name stands for: a build's resolved folder, or a row of the model map."""
        try:
            return folder.resolve() if (folder := self.build_folder(model)) else find_row(model)
        except IngotError:
            return model

    def _source(self, model: str) -> str:
        """Return the checkpoint's hub id or resolved path, or only its last name if a build has no record of it."""
        if folder := self.build_folder(model):
            manifest = Manifest.load(folder)
            return upkeep.CachedBuild(folder.resolve(), manifest).source or manifest.model
        try:
            return provenance.source_id(find_row(model).hf_model_name)
        except IngotError:  # Its export tells why.
            return model

    def _takes_tenants(self, model: str) -> bool:
        """Tell whether this is the tenants' base. If only last names can be compared, the engine checks the fit."""
        if not self.tenants:
            return False
        ours, theirs = self._source(self.first.model), self._source(model)
        return theirs in (ours, short_name(ours)) or short_name(theirs) == ours

    def _checked(self, choice: ModelChoice) -> ModelChoice:
        """Refuse a choice that cannot be loaded. A build decides its own backend and quantization."""
        model, device, quantization = choice.model.strip(), choice.device, choice.quantization
        if not model:
            raise IngotError("No model is picked. Pick one, or give a Hugging Face id or a folder.")
        if quantization not in QUANTIZATIONS:
            raise IngotError(f"There is no quantization {quantization!r}. Give one of {', '.join(QUANTIZATIONS)}.")
        backend = hardware.parse_address(device)[0]
        if folder := self.build_folder(model):
            manifest = Manifest.load(folder)
            device = device if backend == manifest.backend else manifest.backend
            backend = manifest.backend
            quantization = "auto" if manifest.quantization == MIXED or manifest.is_mix else manifest.quantization
        elif not os.path.isdir(model):
            model = next((name for name, row in read_rows().items() if row.hf_model_name == model), model)
        return ModelChoice(model, hardware.find_device(backend, device).address, quantization)

    def build(self, choice: ModelChoice, watch: Watcher | None) -> Path:
        options = {**self._export_options, "quantization": choice.quantization, "backend": None}
        if choice.device != self.first.device:
            options["target"] = None
        if choice.model != self.first.model:
            options["tenants"] = options["draft"] = options["thresholds"] = options["prune_experts"] = None
            if self._takes_tenants(choice.model):
                options["tenants"] = self._export_options.get("tenants") or MAX_TENANTS
        if choice.model != self.first.model or choice.quantization != self.first.quantization:
            options |= dict.fromkeys(["bits", "calibration", "expert_bits", "expert_allocation", "expert_rule"])
        return self.build_folder(choice.model) or find_build(choice.model, choice.device, options, watch=watch)

    def tenant(self, engine: Engine) -> str | None:
        """Return the tenant that answers, or None for the base. If the base cannot chat, the first tenant does."""
        if engine.tenants and (self.named_tenant or not engine.manifest.text.chat_template):
            return self.named_tenant or engine.tenants[0]
        return None

    def loaded(self, choice: ModelChoice) -> Engine | None:
        """Return the engine that was last loaded for this choice, if it is still in use."""
        return self._newest.get(choice)

    def has_loaded(self, choice: ModelChoice, folder: Path) -> bool:
        """Tell whether `load` would give an engine that is there already."""
        return self._identity(choice, folder, self._deltas(choice, folder)) in self._engines

    def load(self, choice: ModelChoice, folder: Path) -> Engine:
        """Return an engine with the build and the deltas as their files are now."""
        with self._lock:
            deltas = self._deltas(choice, folder)
            identity = self._identity(choice, folder, deltas)
            if not (engine := self._engines.get(identity)):
                self._latest = None  # Two models may not fit at once.
                options = {**self._engine_options, "device": choice.device, "deltas": deltas}
                speculation = options.get("speculation")
                needs_head = speculation and speculation.method == "eagle"
                if needs_head and choice.model != self.first.model and not Manifest.load(folder).draft:
                    options["speculation"] = None
                engine = Engine(folder, **options)
                if not engine.tenants:  # Tenants can still be compared on plain text.
                    engine.check_chat()
                self._engines[identity] = engine
            self._latest = self._newest[choice] = engine
            return engine

    def _deltas(self, choice: ModelChoice, folder: Path) -> Options:
        """Return the deltas to load with a build. The base never answers in place of the tenant that was named."""
        deltas = self._engine_options.get("deltas") or {}
        if choice.model == self.first.model:
            return deltas
        if not self._takes_tenants(choice.model):
            return {}
        if Manifest.load(folder).tenants >= len(deltas):
            return deltas
        if self.named_tenant:
            raise IngotError(
                f"{choice.model} has no room for the tenants, so {self.named_tenant} cannot answer on it."
                f" Pick {self.first.model}, or start Ingot without --tenant."
            )
        return {}

    @staticmethod
    def _identity(choice: ModelChoice, folder: Path, deltas: Options) -> Hashable:
        """Return a key that changes with the device, and with any file of the build or of a delta."""
        described = (locate(each.path if isinstance(each, DeltaSource) else each) for each in deltas.values())
        folders = [folder.resolve(), *(each.parent for each in described)]
        files = (path for each in folders for path in sorted(each.iterdir()) if path.is_file())
        return choice.device, tuple((path, file_state(path)) for path in files)
