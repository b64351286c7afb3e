"""A stored delta: a folder with `delta.json`, the tensors under BitDelta's names, and maybe a tokenizer."""

import json
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from runtime.format.manifest import TOKENIZER_FILE, Base, TextSettings
from runtime.format.records import restore
from runtime.system.digests import Digest, digest_files, find_mismatch
from runtime.system.files import BadFile, read_json

FORMAT_VERSION = 1
DELTA_FILE = "delta.json"
TENSORS_FILE = "delta.safetensors"
_REPLACE = "Copy the delta afresh, or make it again with `ingot delta`."


@dataclass(frozen=True)
class DeltaMetadata:
    """All of `delta.json` but its version and the files' digests."""

    base_name: str | None = None
    base_fingerprint: str | None = None  # None until `ingot delta` has seen the base.
    config: dict[str, Any] | None = None  # The fine-tune's, from `ModelSpec.to_config`. An adapter has only some of it.
    text: TextSettings | None = None  # What it leaves unsaid is the base's.
    conv_template: str | None = None  # FastChat's name for a prompt format, which replaces the chat template.
    system_prompt: str | None = None
    base_tables_fingerprint: str | None = None  # Deltas of 0.1.0 have none.

    def tied_to(self, base: Base) -> "DeltaMetadata":
        """Return a copy that only this base will take."""
        return replace(
            self,
            base_name=base.name,
            base_fingerprint=base.fingerprint,
            base_tables_fingerprint=base.tables_fingerprint,
        )

    def save(self, folder: Path) -> None:
        """Write `delta.json`. It lists the folder's other files, so they must be there already."""
        (folder / DELTA_FILE).unlink(missing_ok=True)
        fields = {"format_version": FORMAT_VERSION, **asdict(self), "files": digest_files(folder)}
        (folder / DELTA_FILE).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


@dataclass(frozen=True)
class Delta:
    """An opened delta, whose files match their digests."""

    folder: Path
    name: str  # What errors call it, since the folder may be a temporary one.
    description: DeltaMetadata
    files: dict[str, Digest] = field(repr=False)

    @staticmethod
    def open(folder: Path, name: str | None = None) -> "Delta":
        path = folder / DELTA_FILE
        fields = read_json(path)
        if (version := fields.pop("format_version", None)) != FORMAT_VERSION:
            raise BadFile(f"{path} has delta format {version!r}, not {FORMAT_VERSION}. Upgrade Ingot.")
        try:
            files = restore(dict[str, Digest], fields.pop("files"), "files")
            description = restore(DeltaMetadata, fields)
            if set(files) not in ({TENSORS_FILE}, {TENSORS_FILE, *[TOKENIZER_FILE] * bool(fields["text"])}):
                raise ValueError("it lists the wrong files")
            fault = find_mismatch(folder, files)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BadFile(f"{path} is damaged, or not Ingot's ({error}). {_REPLACE}") from error
        if fault:
            raise BadFile(f"{fault}: it is not the file that this {DELTA_FILE} was made with. {_REPLACE}")
        return Delta(folder, name or str(folder), description, files)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        try:
            with safe_open(self.folder / TENSORS_FILE, "np") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  It is not a dict.
        except SafetensorError as error:
            raise BadFile(f"{self.folder / TENSORS_FILE} is damaged. {_REPLACE}") from error
        for name, each in slices.items():
            if each.get_dtype() not in (("I32",) if name.endswith(".mask") else ("F32", "F16", "BF16")):
                raise BadFile(f"{name} in {self.name} is {each.get_dtype()}. Masks are int32, and the rest floats.")
        return {name: tuple(each.get_shape()) for name, each in slices.items()}

    def read(self, name: str, rows: slice | None = None) -> NDArray[Any]:
        """Return a tensor: a mask as int32, and anything else as float32."""
        with safe_open(self.folder / TENSORS_FILE, "np") as file:
            tensor: NDArray[Any] = file.get_slice(name)[rows] if rows else file.get_tensor(name)
        if tensor.dtype != np.int32 and not np.isfinite(tensor := tensor.astype(np.float32)).all():
            raise BadFile(f"{name} in {self.name} is not finite. {_REPLACE}")
        return tensor
