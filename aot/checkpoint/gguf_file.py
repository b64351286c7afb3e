"""Opens a GGUF file, and restates its settings as the small files of a Hugging Face checkpoint."""

import atexit
import json
import re
import shutil
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from aot.architectures.config import Config
from aot.architectures.registry import FAMILIES, USE_A_FAMILY, gguf_model_type
from aot.checkpoint.gguf_tokenizer import write_tokenizer
from runtime.system.errors import first_line
from runtime.system.files import BadFile

FLOATS = ("F32", "F16", "BF16")
_SETTINGS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
_MOST_DIVISORS = 1024
_MOST_READS = 4_000_000  # A vocabulary of 256,000 tokens with its merges takes about half of these.


class _Reader(gguf.GGUFReader):
    """The library's would follow a damaged count for hours, and past the file's end."""

    _reads = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        self._reads += 1
        if self._reads > _MOST_READS or self.byte_order != "I":
            raise ValueError("its header is too long, or big-endian")
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError("it is cut short")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def check_tensors(self) -> None:
        """A damaged shape, type or offset would give plausible, wrong weights."""
        end = int(self.data_offset)
        for each in sorted(self.tensors, key=lambda each: each.data_offset):
            if each.data_offset < end or each.data_offset % int(self.alignment):
                raise ValueError(f"{each.name} is out of place")
            if not (each.data.size and len(each.shape) >= (1 if each.tensor_type.name in FLOATS else 2)):
                raise ValueError(f"{each.name} has the shape {each.shape.tolist()}")
            end = each.data_offset + each.n_bytes


class GgufFile:
    def __init__(self, path: Path) -> None:
        """The path of a model in several files is its first."""
        self.path, first = path, _open(path)
        self._fields, self.paths = first.fields, [path]
        if (count := self.get("split.count", int, 1)) > 1:
            if not (match := re.fullmatch(rf"(.*-)00001(-of-{count:05}\.gguf)", path.name)):
                raise BadFile(f"{path} is one of {count} files. Give the one named ...-00001-of-{count:05}.gguf.")
            self.paths += [path.with_name(f"{match[1]}{number:05}{match[2]}") for number in range(2, count + 1)]
        self.tensors = {each.name: each for file in (first, *map(_open, self.paths[1:])) for each in file.tensors}

    def get(self, key: str, kind: Any = object, default: Any = None, of: Any = object) -> Any:
        """`of` is the kind of a list's items."""
        if key not in self._fields:
            return default
        try:
            value = self._fields[key].contents()
            if isinstance(value, kind) and (kind is not list or all(isinstance(each, of) for each in value)):
                return value
        except (ValueError, IndexError):
            pass
        raise BadFile(f"{self.path} is damaged: its {key} cannot be read. Download it again.")

    @property
    def is_quantized(self) -> bool:
        return any(each.tensor_type.name not in FLOATS for each in self.tensors.values())

    @property
    def family(self) -> type[Config]:
        return FAMILIES[self.config["model_type"]]

    @cached_property
    def config(self) -> dict[str, Any]:
        """The fields of a `config.json` for this file."""
        kind = self.get("general.architecture", str)
        has_experts = self.get(f"{kind}.expert_count", int | float, 0) > 1
        if not (model_type := gguf_model_type(kind, has_experts)):
            raise BadFile(f"{self.path} has the architecture {kind!r}{' with experts' * has_experts}. {USE_A_FAMILY}")
        if "token_embd.weight" not in self.tensors:
            raise BadFile(f"{self.path} has no token_embd.weight. Give a whole model, not an adapter or vocabulary.")
        stated = _SETTINGS | FAMILIES[model_type].gguf_fields
        fields = {name: value for key, name in stated.items() if (value := self.get(f"{kind}.{key}", int | float))}
        fields.setdefault("rope_theta", 10000.0)  # llama.cpp's for every model.
        fields.setdefault("num_key_value_heads", heads := fields.get("num_attention_heads", 1))
        dim = fields.setdefault("head_dim", fields.get("hidden_size", 0) // heads)
        return fields | {
            "model_type": model_type,
            "vocab_size": int(self.tensors["token_embd.weight"].shape[-1]),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": "blk.0.attn_output.bias" in self.tensors,
            "partial_rotary_factor": self.get(f"{kind}.rope.dimension_count", int, dim) / (dim or 1),
            "rope_scaling": self._rope_scaling(kind),
        }

    def _rope_scaling(self, kind: str) -> dict[str, Any] | None:
        if "rope_factors_long.weight" in self.tensors:
            return {"rope_type": "longrope"}
        if "rope_freqs.weight" in self.tensors:  # Llama 3's rule, worked out for each frequency.
            divisors = self.tensors["rope_freqs.weight"].data
            return {"rope_type": "divisors", "divisors": divisors.tolist() if divisors.size <= _MOST_DIVISORS else None}
        factor = self.get(f"{kind}.rope.scaling.factor", float) or self.get(f"{kind}.rope.scale_linear", float)
        method = self.get(f"{kind}.rope.scaling.type", str, "linear")
        return {"rope_type": method, "factor": factor} if factor and method != "none" else None

    def write_settings(self) -> Path:
        """Gives their folder, which lasts as long as this process."""
        folder = Path(tempfile.mkdtemp(prefix="ingot-gguf-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        write_tokenizer(self, folder)
        return folder


def _open(path: Path) -> _Reader:
    if not path.is_file():
        raise BadFile(f"{path} is missing. Put all of the model's files in one folder.")
    try:
        (reader := _Reader(path)).check_tensors()
    except Exception as error:  # A foreign header can make the library raise anything.
        raise BadFile(f"Cannot read {path} as GGUF ({first_line(error)}). Download it again.") from error
    return reader
