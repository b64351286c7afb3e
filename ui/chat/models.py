"""The models that a chat can pick from, and those that are loaded."""

import gc
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet, WeakValueDictionary

from aot.cache import names, provenance, upkeep
from aot.cache.store import artifacts_folder
from aot.catalog import builtin_rows, find_row, short_name
from runtime import Engine, IngotError
from runtime.format.builds import QUANTIZATIONS, is_build
from runtime.format.delta_source import DeltaSource, locate
from runtime.format.layout import MAX_TENANTS
from runtime.format.manifest import MIXED, Manifest
from runtime.placement.choice import AUTO, Choice, parse_device
from runtime.system import hardware
from runtime.system.child import Progress, Watcher
from runtime.system.digests import file_state
from runtime.system.files import user_path
from ui.chat import devices, offers
from ui.chat.offers import Offer

Options = Mapping[str, Any]
_SHARED_MEMORY = 0.6  # The share of the machine's within which a model is loaded beside others.


@dataclass(frozen=True)
class ModelChoice:
    model: str  # A MODEL, or the name of a cached build.
    device: str  # As --device takes it.
    quantization: str


class _Loaded(NamedTuple):
    choice: ModelChoice
    folder: Path
    engine: Engine


class User(Protocol):
    def release_if_idle(self) -> None:
        """Let go of any engine, unless it is replying. Any thread may call this."""


def _device_for(manifest: Manifest, device: str) -> str:
    """Return the device, or the build's own backends if it cannot run there."""
    backend = manifest.placement.backend
    return device if parse_device(device) is None or hardware.backends_of(device) == backend else backend


class ModelPool:
    """The engines that chats share. One is unloaded once no chat uses it and another has been loaded."""

    def __init__(self, model: str, export_options: Options, engine_options: Options, tenant: str | None = None) -> None:
        """A draft head, pruning, bits and calibration apply only to `model`. Deltas go with any build of it."""
        self.named_tenant = tenant
        self.tenants = list(engine_options.get("deltas") or ())
        self._export_options, self._engine_options = export_options, engine_options
        self.artifacts = artifacts_folder(export_options.get("artifacts"))
        usual = export_options.get("backend") or ("cpu" if export_options.get("target") else AUTO)
        device = engine_options.get("device") or usual
        self.first = self._checked(ModelChoice(model, device, export_options.get("quantization") or "auto"))
        self._engines = WeakValueDictionary[Hashable, Engine]()  # By `_identity`.
        self._newest = WeakValueDictionary[ModelChoice, Engine]()
        self._latest: _Loaded | None = None
        self.users = WeakSet[User]()
        self._lock = threading.Lock()
        self._chosen: dict[tuple[ModelChoice, Path], str | None] = {}  # The devices of each build that was found.

    def built(self) -> list[Offer]:
        """Return the models in the cache that can chat, the newest first."""
        return [offers.built(each) for each in names.listed(self.artifacts) if each.manifest.text.chat_template]

    def offer_for(self, model: str) -> Offer:
        """Describe any MODEL, by the name of its build if it has one."""
        with suppress(IngotError):
            return offers.built(names.find(self.artifacts, model))
        return Offer(model, "", None, None)

    def build_folder(self, model: str) -> Path | None:
        """Return the build's folder, if this is the folder or the name of one."""
        meant = names.resolve(self.artifacts, model, {})[0]
        return user_path(meant) if is_build(meant) else None

    def fixed_build(self, model: str) -> Path | None:
        """Return the build's folder, if this names a build that cannot be made again with other options."""
        meant = names.recipe(self.artifacts, model, {})[0]
        return user_path(meant) if is_build(meant) else None

    def changed(self, before: ModelChoice, **change: str) -> ModelChoice:
        """Return a choice with one field changed. A model that names a build brings its backend and its weights."""
        if "model" not in change:
            return replace(before, **change)
        if not (folder := self.build_folder(model := change["model"].strip())):
            return replace(before, model=model)
        return self.resolve(ModelChoice(model, _device_for(Manifest.load(folder), before.device), "auto"))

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
        if folder := self.fixed_build(model):
            manifest = Manifest.load(folder)
            device = _device_for(manifest, device)
            quantization = "auto" if manifest.quantization == MIXED or manifest.is_mix else manifest.quantization
        elif not os.path.isdir(model):
            short = next((name for name, row in builtin_rows().items() if row.hf_model_name == model), model)
            model = short if self._referent(short) == self._referent(model) else model
        device = hardware.addresses_of(hardware.named_devices(device)) if parse_device(device) else AUTO
        return ModelChoice(model, device, quantization)

    def build(self, choice: ModelChoice, watch: Watcher | None) -> Path:
        options = {**self._export_options, "quantization": choice.quantization, "backend": None}
        if choice.device != self.first.device:
            options |= dict.fromkeys(["target", "layers"])
        if choice.model != self.first.model:
            options |= dict.fromkeys(
                ["tenants", "draft", "thresholds", "prune_experts", "chat_template", "layers", "experts"]
            )
            if self._takes_tenants(choice.model):
                options["tenants"] = self._export_options.get("tenants") or MAX_TENANTS
        if choice.model != self.first.model or choice.quantization != self.first.quantization:
            options |= dict.fromkeys(name for name in names.ROUNDING_OPTIONS if name != "quantization")
        if folder := self.fixed_build(choice.model):
            return folder
        held = Counter[str]()  # A model on a GPU is unloaded to make room for the next.
        for engine in list(self._engines.values()):
            held.update(engine.device_bytes)
        tokens = devices.tokens_asked(self._engine_options)
        found = devices.choose(
            choice.model, parse_device(choice.device), options, tokens=tokens, held=held, watch=watch
        )
        if found.remark:
            watch(Progress(found.remark)) if watch else print(found.remark, file=sys.stderr)
        self.note_devices(choice, found)
        return found.folder

    def note_devices(self, choice: ModelChoice, found: Choice) -> None:
        """Have `load` use the devices that a build was made for."""
        self._chosen[choice, found.folder] = found.device

    def tenant(self, engine: Engine) -> str | None:
        """Return the tenant that answers, or None for the base. If the base cannot chat, the first tenant does."""
        if engine.tenants and (self.named_tenant or not engine.manifest.text.chat_template):
            return self.named_tenant or engine.tenants[0]
        return None

    @property
    def latest(self) -> ModelChoice | None:
        """The choice that was loaded last, and still is."""
        latest = self._latest
        return latest.choice if latest else None

    def loaded(self, choice: ModelChoice) -> Engine | None:
        """Return the engine that was last loaded for this choice, if it is still in use."""
        return self._newest.get(choice)

    def load(self, choice: ModelChoice, folder: Path) -> Engine:
        """Return an engine with the build and the deltas as their files are now.

        If that fails, the model that was loaded last is still loaded, or has been loaded again.
        """
        with self._lock:
            return self._take(choice, folder, self._load_new)

    def _take(self, choice: ModelChoice, folder: Path, make: Callable[[ModelChoice, Path, Options], Engine]) -> Engine:
        """Make this the latest engine. `make` gives one unless it is loaded already."""
        deltas = self._deltas(choice, folder)
        identity = self._identity(choice, folder, deltas)
        if not (engine := self._engines.get(identity)):
            engine = self._engines[identity] = make(choice, folder, deltas)
        self._latest, self._newest[choice] = _Loaded(choice, folder, engine), engine
        return engine

    def _load_new(self, choice: ModelChoice, folder: Path, deltas: Options) -> Engine:
        (manifest := Manifest.load(folder)).verify(folder)
        if not self._engines or self._fits_beside_others(manifest):
            return self._new_engine(choice, folder, deltas)
        last = self._latest and self._latest[:2]
        self._unload_idle()
        try:
            return self._new_engine(choice, folder, deltas)
        except (IngotError, OSError, MemoryError) as error:
            failure = IngotError(str(error) or "There is not enough memory for this model.")
        if last:  # Only now has the error let go of what the failed load had taken.
            gc.collect()
            with suppress(IngotError, OSError):
                self._take(*last, self._new_engine)
        raise failure

    def _fits_beside_others(self, manifest: Manifest) -> bool:
        """On a GPU none does, since each cache is sized from the memory that is free."""
        loaded = list(self._engines.values())
        if manifest.uses_gpu and any(each.manifest.uses_gpu for each in loaded):
            return False
        if not manifest.uses_cpu:
            return True
        taken = sum(each.manifest.weight_bytes + each.limits.cache_bytes for each in loaded)
        return taken + manifest.weight_bytes < hardware.host_memory() * _SHARED_MEMORY

    def _unload_idle(self) -> None:
        self._latest = None
        self._newest.clear()
        for each in list(self.users):
            each.release_if_idle()
        gc.collect()  # An engine's parts refer to each other.

    def _new_engine(self, choice: ModelChoice, folder: Path, deltas: Options) -> Engine:
        device = self._chosen.get((choice, folder), parse_device(choice.device))
        options = {**self._engine_options, "device": device, "deltas": deltas}
        speculation = options.get("speculation")
        needs_head = speculation and speculation.method == "eagle"
        if needs_head and choice.model != self.first.model and not Manifest.load(folder).draft:
            options["speculation"] = None
        engine = Engine(folder, **options)
        if not engine.tenants:  # Tenants can still be compared on plain text.
            engine.check_chat()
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
