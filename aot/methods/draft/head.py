"""An EAGLE head's folder: the published files, and `ingot.json` beside them if we trained it."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from aot.architectures.registry import parse_spec
from aot.checkpoint.source import CheckpointSource
from aot.methods.schemas import HeadFields
from runtime.format.spec import ModelSpec
from runtime.system.files import BadFile, read_json
from runtime.system.validation import validate

FORMAT_VERSION = 1
METADATA_FILE, WEIGHTS_FILE = "ingot.json", "pytorch_model.bin"  # Every version of the original reads this kind.
# A head is dense and Llama-like whatever model its config.json was copied from.
_AS_LLAMA = {"model_type": "llama", "architectures": None, "num_local_experts": None, "layer_types": None}


@dataclass(frozen=True)
class HeadMetadata:
    vocabulary: list[int] | None = None  # The tokens that it drafts, if not all.
    training: dict[str, Any] = field(default_factory=dict)  # How it was made. Only people read this.

    def save(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, "training": self.training, "vocabulary": self.vocabulary}
        (folder / METADATA_FILE).write_text(json.dumps(fields) + "\n", encoding="utf-8")


@dataclass(frozen=True)
class HeadCheckpoint:
    source: CheckpointSource
    spec: ModelSpec
    has_bias: bool  # In `fc`.
    vocabulary: list[int]

    @staticmethod
    def open(name: str, target: ModelSpec) -> "HeadCheckpoint":
        """Open a head by its absolute path or Hugging Face id, and check that it fits. No weights are fetched yet."""
        source = CheckpointSource.open(name, METADATA_FILE)
        if not (source.folder / "config.json").is_file():
            raise BadFile(f"{name} has no config.json. Give --draft an EAGLE head's folder, once it is trained.")
        fields = read_json(source.folder / "config.json")
        if "draft_vocab_size" in fields:
            raise BadFile(f"{name} is an EAGLE-3 head, which is not supported. Use one for EAGLE-1 or EAGLE-2.")
        spec = parse_spec(fields | _AS_LLAMA, name)
        for size in ("hidden_size", "vocab_size"):
            own, needed = getattr(spec, size), getattr(target, size)
            if own != needed:
                raise BadFile(
                    f"The draft head {name} has {size} {own}, but the model has {needed}. Use a head that was made"
                    " for this model, or make one with `ingot draft train`."
                )
        if fields.get("qkv_bias"):
            biased = (replace(each, attention=replace(spec.first_attention, qkv_bias=True)) for each in spec.layers)
            spec = replace(spec, layers=tuple(biased))
        first = replace(spec.layers[0], has_input_norm=False)
        spec = replace(spec, layers=(first, *spec.layers[1:]), tie_word_embeddings=False)
        vocabulary = _read_vocabulary(source.folder / METADATA_FILE, spec.vocab_size)
        return HeadCheckpoint(source, spec, bool(fields.get("bias", True)), vocabulary or list(range(spec.vocab_size)))


def _read_vocabulary(path: Path, vocab_size: int) -> list[int] | None:
    if not path.exists():
        return None
    fields = read_json(path)
    if (version := fields.get("format_version")) != FORMAT_VERSION:
        raise BadFile(f"{path} has draft format {version!r}, not {FORMAT_VERSION}. Upgrade Ingot.")
    way_out = "Set it to null for all."
    tokens = validate(HeadFields, fields, str(path), way_out).vocabulary
    if tokens is not None and not 0 < len(tokens) == len({each for each in tokens if 0 <= each < vocab_size}):
        raise BadFile(f"{path}: vocabulary must list distinct ids below {vocab_size}. {way_out}")
    return tokens
