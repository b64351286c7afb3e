"""An EAGLE head's folder: the published files, and `ingot.json` beside them if we trained it."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from aot.architectures.registry import parse_spec
from aot.checkpoint.source import Source
from runtime.format.spec import ModelSpec
from runtime.system.files import BadFile, read_json

FORMAT_VERSION = 1
DESCRIPTION_FILE, WEIGHTS_FILE = "ingot.json", "pytorch_model.bin"  # Every version of the original reads this kind.
# A head is dense and Llama-like whatever model its config.json was copied from.
_AS_LLAMA = {"model_type": "llama", "architectures": None, "num_local_experts": None, "layer_types": None}


@dataclass(frozen=True)
class Description:
    vocabulary: list[int] | None = None  # The tokens that it guesses, if not all.
    training: dict[str, Any] = field(default_factory=dict)  # How it was made. Only people read this.

    def save(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, "training": self.training, **asdict(self)}
        (folder / DESCRIPTION_FILE).write_text(json.dumps(fields) + "\n", encoding="utf-8")

    @staticmethod
    def load(folder: Path, vocab_size: int) -> "Description":
        if not (path := folder / DESCRIPTION_FILE).exists():
            return Description()
        fields = read_json(path)
        if (version := fields.get("format_version")) != FORMAT_VERSION:
            raise BadFile(f"{path} has draft format {version!r}, not {FORMAT_VERSION}. Upgrade Ingot.")
        if (tokens := fields.get("vocabulary")) is not None and not (
            isinstance(tokens, list)
            and all(type(each) is int and 0 <= each < vocab_size for each in tokens)
            and len(set(tokens)) == len(tokens) > 0
        ):
            raise BadFile(f"{path}: vocabulary must list distinct ids below {vocab_size}. Set it to null for all.")
        return Description(tokens, fields.get("training") or {})


@dataclass(frozen=True)
class Head:
    source: Source
    spec: ModelSpec
    has_bias: bool  # In `fc`.
    vocabulary: list[int]

    @staticmethod
    def open(name: str, target: ModelSpec) -> "Head":
        """`name` is an absolute path or a Hugging Face id. The weights are not fetched yet."""
        source = Source.open(name, DESCRIPTION_FILE)
        if not (path := source.folder / "config.json").is_file():
            raise BadFile(f"{name} has no config.json. Give --draft an EAGLE head's folder, once it is trained.")
        fields = read_json(path)
        if "draft_vocab_size" in fields:
            raise BadFile(f"{name} is an EAGLE-3 head, which is not supported. Use one for EAGLE-1 or EAGLE-2.")
        spec = parse_spec(fields | _AS_LLAMA, name)
        for size in ("hidden_size", "vocab_size"):
            if (own := getattr(spec, size)) != (needed := getattr(target, size)):
                raise BadFile(
                    f"The draft head {name} has {size} {own}, but the model has {needed}. Use a head that was made"
                    " for this model, or make one with `ingot draft train`."
                )
        if fields.get("qkv_bias"):
            biased = (replace(each, attention=replace(each.attention, qkv_bias=True)) for each in spec.layers)
            spec = replace(spec, layers=tuple(biased))
        first = replace(spec.layers[0], has_input_norm=False)
        spec = replace(spec, layers=(first, *spec.layers[1:]), tie_word_embeddings=False)
        vocabulary = Description.load(source.folder, spec.vocab_size).vocabulary or list(range(spec.vocab_size))
        return Head(source, spec, bool(fields.get("bias", True)), vocabulary)
