"""What a build holds and how its step is called: the contract between the builder and the runtime."""

import json
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path

from runtime.errors import IngotError

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
MODULE_FILE = "model.vmfb"
WEIGHTS_FILE = "weights.irpa"
TOKENIZER_FILE = "tokenizer.json"
PARAMETER_SCOPE = "model"

# A layer's cache is `[pages, 2 * kv_heads, PAGE, head_dim]`, keys before values, flattened to rows of `head_dim`.
# Neighbouring slots of one head are neighbours in memory, and no stride depends on the capacity.
PAGE = 32


def weight_format(quantization: str, precision: str) -> str:
    """The name of the format that the layers' weights are stored in."""
    return precision if quantization == "none" else quantization


def unreadable(path: Path, cause: Exception) -> IngotError:
    """For damage that a file's size does not show. Without its manifest, a build is made again from the checkpoint."""
    detail = str(cause).partition("\n")[0][:300]
    return IngotError(f"Cannot load {path} ({detail}). Delete the build's {MANIFEST_FILE} and export the model again.")


class Column(IntEnum):
    """The step's table has one i32 row per token. A token attends to two stretches of `read_slots`, itself last."""

    TOKEN = 0
    POSITION = 1  # Counts every earlier token of the sequence, evicted or not.
    WRITE_SLOT = 2
    START = 3
    LENGTH = 4
    TAIL_START = 5  # The tail is a draft node's path from the root of its tree.
    TAIL_LENGTH = 6
    SINKS = 7  # The first slots read, which the token sees from its rank among what it reads, not from its position.


@dataclass(frozen=True)
class Shape:
    layers: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    sliding_window: int | None


@dataclass(frozen=True)
class TextSettings:
    chat_template: str | None
    special_tokens: dict[str, str]  # What the template may name, such as `bos_token`.
    stop_tokens: list[int]
    system_prompt: str | None


@dataclass(frozen=True)
class Manifest:
    model: str
    revision: str | None
    random_weights: bool
    quantization: str
    precision: str
    backend: str
    target: str
    machine: str
    cpu_features: list[str]
    toolchain: dict[str, str]
    max_tokens: int
    shape: Shape
    text: TextSettings
    file_sizes: dict[str, int]

    def save(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / MANIFEST_FILE).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        """Read a build's manifest, and check that the files it lists are whole."""
        path = folder / MANIFEST_FILE
        if not path.is_file():
            raise IngotError(f"{folder} is not a build: it has no {MANIFEST_FILE}. `python -m aot.export` makes one.")
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format_version")) != FORMAT_VERSION:
                raise IngotError(f"{folder} has build format {version}, not {FORMAT_VERSION}. Upgrade Ingot to run it.")
            manifest = cls(**fields | {"shape": Shape(**fields["shape"]), "text": TextSettings(**fields["text"])})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise IngotError(f"{path} is damaged ({error}). Export the model again.") from error
        for name, size in manifest.file_sizes.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise IngotError(f"{folder / name} is missing or not the {size} bytes built. Export the model again.")
        return manifest

    @property
    def label(self) -> str:
        """How front ends name this build."""
        weights = weight_format(self.quantization, self.precision)
        warning = ", RANDOM WEIGHTS: for benchmarks only" if self.random_weights else ""
        return f"{self.model} ({weights}, {self.backend} {self.target}{warning})"
