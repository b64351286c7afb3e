"""What an export was asked for. It names its build without the network or torch, so a cache hit is quick."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from aot import keys
from aot.backends import Target
from aot.catalog import Row
from aot.sparse.thresholds import ThresholdsFile
from aot.store import BUILDS
from runtime.manifest import WEIGHTS_FILES, weight_format

_REVISION_DIGITS = 10


@dataclass(frozen=True)
class Request:
    row: Row
    target: Target
    quantization: str
    precision: str
    random_weights: bool
    artifacts: Path
    weights_file: str = WEIGHTS_FILES["irpa"]
    tenants: int = 0
    draft: str | None = None  # An absolute path, or a Hugging Face id.
    thresholds: ThresholdsFile | None = None

    def build_folder(self, revision: str | None) -> Path:
        return self.artifacts / BUILDS / (f"{self._stem}-{revision[:_REVISION_DIGITS]}" if revision else self._stem)

    def cached_folder(self) -> Path | None:
        """For a hub model, that of the revision which was last downloaded here, or else the newest that was built."""
        if self.row.is_local:
            return self.build_folder(None)
        from huggingface_hub.constants import HF_HUB_CACHE

        with suppress(OSError, ValueError):
            last = Path(HF_HUB_CACHE, f"models--{self.row.model.replace('/', '--')}", "refs", "main")
            return self.build_folder(last.read_text().strip())
        built = (self.artifacts / BUILDS).glob(f"{self._stem}-{'?' * _REVISION_DIGITS}")
        return max(built, key=lambda folder: folder.stat().st_mtime, default=None)

    @cached_property
    def _stem(self) -> str:
        path, endings = Path(self.row.hf_model_name), (".json", ".jinja", ".safetensors", ".bin")
        state = [keys.folder_state(each, endings) for each in (path, Path(self.draft or "")) if each.is_absolute()]
        options = [self.quantization, self.precision, self.random_weights, self.weights_file, self.tenants, self.draft]
        key = keys.key(self.row, state, self.target, options, self.thresholds and self.thresholds.text, keys.builder())
        name = re.sub(r"[^\w.-]+", "_", path.name[:80], flags=re.ASCII)
        return (
            f"{name}-{weight_format(self.quantization, self.precision)}-{self.target.backend}-{self.target.name}-{key}"
        )
