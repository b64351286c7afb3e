"""What an export was asked for. It names its build without the network or torch, so a cache hit is quick."""

import re
from dataclasses import dataclass
from pathlib import Path

from aot import store
from aot.backends import Target
from aot.catalog import Row
from runtime.manifest import weight_format


@dataclass(frozen=True)
class Request:
    row: Row
    backend: str
    target: Target
    quantization: str
    precision: str
    random_weights: bool
    artifacts: Path

    @property
    def model(self) -> str:
        """A folder goes by its own name, so that a build does not carry its maker's paths."""
        path = Path(self.row.hf_model_name)
        return path.name if path.is_absolute() else self.row.hf_model_name

    @property
    def build_folder(self) -> Path:
        path = Path(self.row.hf_model_name)
        key = store.key(
            [self.row, store.folder_state(path) if path.is_absolute() else None],
            [self.target, self.quantization, self.precision, self.random_weights],
            [store.toolchain(), store.code_version("aot/**/*.py", "runtime/manifest.py")],
        )
        weights = weight_format(self.quantization, self.precision)
        name = re.sub(r"[^\w.-]+", "_", path.name[:80], flags=re.ASCII)
        return self.artifacts / "builds" / f"{name}-{weights}-{self.target.name}-{key}"
