"""The models that a chat can pick from, and those that are loaded."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from aot import upkeep
from aot.catalog import read_rows
from aot.store import BUILDS, artifacts_folder
from runtime import Engine, IngotError, hardware
from runtime.builds import QUANTIZATIONS, find_build, is_build
from runtime.child import Watcher
from runtime.files import user_path
from runtime.manifest import MIXED, Manifest


@dataclass(frozen=True)
class Choice:
    model: str  # A MODEL, or the name of a cached build.
    device: str
    quantization: str


class Models:
    """Chats share an engine. It is unloaded once no chat uses it and another has been loaded."""

    def __init__(
        self,
        model: str,
        export_options: Mapping[str, Any],
        engine_options: Mapping[str, Any],
        tenant: str | None = None,
    ) -> None:
        """Deltas, a head, pruning, bits, calibration and the `tenant` that chats are `model`'s alone."""
        self._tenant, self.tenants = tenant, list(engine_options.get("deltas") or ())
        self._export_options, self._engine_options = export_options, engine_options
        self.artifacts = artifacts_folder(export_options.get("artifacts"))
        device = engine_options.get("device") or export_options.get("backend") or "cpu"
        self.first = self.settle(Choice(model, device, export_options.get("quantization") or "auto"))
        self._engines = WeakValueDictionary[Choice, Engine]()
        self._latest: Engine | None = None
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        """A build of a hub model goes by that model's name. One from a folder has only its own."""
        rows = read_rows()
        built = [
            each.manifest.model if each.manifest.revision else each.folder.name
            for each in upkeep.builds(self.artifacts)
            if each.manifest and each.manifest.text.chat_template
        ]
        named = {row.hf_model_name for row in rows.values()}
        return list(dict.fromkeys([self.first.model, *rows, *(name for name in built if name not in named)]))

    def built(self, model: str) -> Path | None:
        """The build's folder, if this names a build rather than a model."""
        places = (model, str(self.artifacts / BUILDS / model))
        return next((user_path(each) for each in places if is_build(each)), None)

    def settle(self, choice: Choice) -> Choice:
        """In one spelling. A build decides its own backend and quantization."""
        device, quantization = choice.device, choice.quantization
        if not (model := choice.model.strip()):
            raise IngotError("No model is picked. Pick one, or give a Hugging Face id or a folder.")
        if quantization not in QUANTIZATIONS:
            raise IngotError(f"There is no quantization {quantization!r}. Give one of {', '.join(QUANTIZATIONS)}.")
        backend = hardware.parse_address(device)[0]
        if folder := self.built(model):
            manifest = Manifest.load(folder)
            device = device if backend == manifest.backend else manifest.backend
            backend, quantization = (
                manifest.backend,
                "auto" if manifest.quantization == MIXED else manifest.quantization,
            )
        elif not os.path.isdir(model):
            model = next((name for name, row in read_rows().items() if row.hf_model_name == model), model)
        return Choice(model, hardware.find_device(backend, device).address, quantization)

    def build(self, choice: Choice, watch: Watcher | None) -> Path:
        options = {**self._export_options, "quantization": choice.quantization, "backend": None}
        if choice.device != self.first.device:
            options["target"] = None
        if choice.model != self.first.model:
            options["tenants"] = options["draft"] = options["thresholds"] = options["prune_experts"] = None
        if choice.model != self.first.model or choice.quantization != self.first.quantization:
            options |= dict.fromkeys(["bits", "calibration", "expert_bits", "expert_allocation", "expert_rule"])
        return self.built(choice.model) or find_build(choice.model, choice.device, options, watch=watch)

    def tenant(self, engine: Engine) -> str | None:
        """Who chats. Many bases cannot, and then the first tenant does."""
        if engine.tenants and (self._tenant or not engine.manifest.text.chat_template):
            return self._tenant or engine.tenants[0]
        return None

    def loaded(self, choice: Choice) -> Engine | None:
        return self._engines.get(choice)

    def load(self, choice: Choice, folder: Path) -> Engine:
        with self._lock:
            if not (engine := self.loaded(choice)):
                self._latest = None  # Two models may not fit at once.
                options = {**self._engine_options, "device": choice.device}
                if choice.model != self.first.model:
                    needs_head = (chosen := options.get("speculation")) and chosen.method == "eagle"
                    options |= {"deltas": None, "speculation": None if needs_head else chosen}
                engine = Engine(folder, **options)
                if not engine.tenants:  # Tenants can still be compared on plain text.
                    engine.check_chat()
                self._engines[choice] = engine
            self._latest = engine
            return engine


def devices() -> list[hardware.Hardware]:
    return [each for backend in hardware.DRIVERS for each in hardware.devices(backend)]
