"""Opens what a user gives as a tenant: our own delta, or a file that the builder must first convert to one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from runtime.format.builds import flags, run_builder
from runtime.format.delta import DELTA_FILE, TENSORS_FILE, Delta
from runtime.format.layout import EMBEDDING
from runtime.format.manifest import Manifest
from runtime.system.files import BadFile, user_path

ORIGINAL_FILE = "diff.pt"
ADAPTER_FILE = "adapter_config.json"


def locate(given: str | os.PathLike[str]) -> Path:
    """Return the file that tells what kind of delta this is."""
    path = user_path(given)
    if os.path.isfile(path) and path.suffix not in (".json", ".safetensors") and not path.name.startswith("adapter_"):
        return path
    folder = path.parent if os.path.isfile(path) else path
    for name in (DELTA_FILE, ORIGINAL_FILE, ADAPTER_FILE):
        if os.fspath(given) and os.path.isfile(folder / name):
            return folder / name
    if os.path.isfile(folder / TENSORS_FILE):
        raise BadFile(f"{folder / DELTA_FILE} is missing. Copy the delta's whole folder.")
    if os.path.isfile(folder / "config.json"):
        raise BadFile(f"{folder} is a whole model. `ingot delta create` makes a delta of it.")
    raise BadFile(
        f"There is no delta at {os.fspath(given)!r}. Give a folder from `ingot delta`, a BitDelta {ORIGINAL_FILE} or"
        " its folder, or the folder of a LoRA adapter."
    )


@dataclass(frozen=True)
class DeltaSource:
    """Where a tenant's delta comes from, and the settings that the user gave with it."""

    path: str | os.PathLike[str]
    tokenizer: str | None = None  # A model to take it from, for a converted file that has none beside it.
    conv_template: str | None = None  # These two replace the delta's own.
    system_prompt: str | None = None

    @contextmanager
    def opened(self, build: Path, manifest: Manifest) -> Iterator[Delta]:
        if (file := locate(self.path)).name == DELTA_FILE:
            yield self._overriding(Delta.open(file.parent))
            return
        with tempfile.TemporaryDirectory(prefix="ingot-delta-") as folder:
            options = flags({"source": file, "output": folder, "build": build, "tokenizer": self.tokenizer})
            run_builder("aot.methods.delta", options, f"conversion of {file}")
            delta = Delta.open(Path(folder), os.fspath(self.path))
            _check_origin(delta, file, manifest)
            yield self._overriding(delta)

    def _overriding(self, delta: Delta) -> Delta:
        own = delta.description
        system_prompt = own.system_prompt if self.system_prompt is None else self.system_prompt
        changed = replace(own, conv_template=self.conv_template or own.conv_template, system_prompt=system_prompt)
        return replace(delta, description=changed)


def _check_origin(delta: Delta, file: Path, manifest: Manifest) -> None:
    """Refuse a converted file that has nothing to tie it to the build's weights. A folder's name proves nothing."""
    named = delta.description.base_name
    if delta.description.base_fingerprint or manifest.random_weights:
        return
    if file.name != ADAPTER_FILE and EMBEDDING in delta.shapes:  # `check_fit` compares that with the base's.
        return
    hub_id = (manifest.base.name if manifest.base else manifest.model).lower()
    hub_names = (hub_id, f"{hub_id}@{manifest.revision}") if manifest.revision else ()
    if named and named.lower() in hub_names:
        return
    origin = f"was trained on {named}, which cannot be shown to be" if named else "does not say that it was tuned from"
    raise BadFile(
        f"{delta.name} {origin} this build's {manifest.model}. If that is its base, say so with"
        " `ingot delta import PATH --base MODEL`, and load the result."
    )
