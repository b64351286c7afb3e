"""Opens a GGUF file, and reads its metadata as the fields of a Hugging Face `config.json`."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from aot.architectures.config import Config
from aot.architectures.registry import FAMILIES, USE_A_FAMILY, gguf_model_type
from runtime.system.errors import first_line
from runtime.system.files import BadFile

FLOATS = ("F32", "F16", "BF16")
_CONFIG_FIELDS = {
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
_BY_LAYER = ("feed_forward_length", "attention.head_count_kv")  # These may be lists, if the family reads those.
_ROPE_FIELDS = {  # By what follows `rope.scaling.`.
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_log_multiplier": "mscale_all_dim",
}
ROPE_TENSORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
# Ollama's converter has keys of its own, and puts in the parts for images and sound. Its files leave out settings or
# misstate them, such as RoPE's scaling and the tokenizer's type, so they would give plausible but wrong text.
_OLLAMA_KEYS = ("rope.local.freq_base", "rope.global.freq_base", "rope.scaling_beta", "rope.scaling.beta_fast")
_OLLAMA_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.")
_MAX_DIVISORS = 1024
_MAX_READS = 4_000_000  # A vocabulary of 256,000 tokens with its merges takes about half of these.


class _BoundedReader(gguf.GGUFReader):
    """A reader with limits. The library's would follow a damaged count for hours, and past the file's end."""

    _reads = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        self._reads += 1
        if self._reads > _MAX_READS or self.byte_order != "I":
            raise ValueError("its header is too long, or big-endian")
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError("it is cut short")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def check_tensors(self) -> None:
        """Refuse a damaged shape, type or offset, which would give plausible but wrong weights."""
        end = int(self.data_offset)
        for each in sorted(self.tensors, key=lambda each: each.data_offset):
            if each.data_offset < end or each.data_offset % int(self.alignment):
                raise ValueError(f"{each.name} is out of place")
            if not (each.data.size and len(each.shape) >= (1 if each.tensor_type.name in FLOATS else 2)):
                raise ValueError(f"{each.name} has the shape {each.shape.tolist()}")
            end = each.data_offset + each.n_bytes


class GgufFile:
    """A GGUF model's metadata and tensors. A split model is opened by the path of its first file."""

    def __init__(self, path: Path) -> None:
        first = _open(path)
        self.path = path
        self.paths = [path]
        self._fields = first.fields
        count = self.get("split.count", int, 1)
        if count > 1:
            match = re.fullmatch(rf"(.*-)00001(-of-{count:05}\.gguf)", path.name)
            if not match:
                raise BadFile(f"{path} is one of {count} files. Give the one named ...-00001-of-{count:05}.gguf.")
            self.paths += [path.with_name(f"{match[1]}{index:05}{match[2]}") for index in range(2, count + 1)]
        self.tensors = {each.name: each for file in (first, *map(_open, self.paths[1:])) for each in file.tensors}
        self.is_quantized = any(each.tensor_type.name not in FLOATS for each in self.tensors.values())

    def get(self, key: str, kind: Any = object, default: Any = None, of: Any = object) -> Any:
        """Return a metadata value, which must be of the type `kind`. `of` is the type of a list's items."""
        if key not in self._fields:
            return default
        with suppress(ValueError, IndexError):
            value = self._fields[key].contents()
            if isinstance(value, kind) and (kind is not list or all(isinstance(each, of) for each in value)):
                return value
        raise BadFile(f"{self.path} is damaged: its {key} cannot be read. Download it again.")

    def setting(self, key: str, kind: Any = int | float, default: Any = None) -> Any:
        """Return a value by its key after the architecture's name. A list must be of numbers."""
        value = self.get(f"{self.get('general.architecture', str)}.{key}", kind, default)
        if isinstance(value, list) and not all(isinstance(each, int | float) for each in value):
            raise BadFile(f"{self.path} is damaged: its {key} cannot be read. Download it again.")
        return value

    def has_tensor(self, name: str) -> bool:
        return name in self.tensors

    @property
    def model_name(self) -> str:
        """A name such as Qwen3-4B:Q4_K_M. Converters may give a folder's name or a revision in place of the model's."""
        stated = self.get("general.name", str, "")
        if not stated.strip() or re.fullmatch(r"[0-9a-f]{32,}|hf|models?|merged", stated, re.IGNORECASE):
            size = self.get("general.size_label", str, "")
            stated = "" if self.path.suffix else f"{self.get('general.architecture')} {size}"  # A blob's is a hash.
        if not (name := re.sub(r"[^\w.]+", "-", stated[:100]).strip("-.")):
            return self.path.name
        kinds = {each.value: each.name.partition("_")[2] for each in gguf.LlamaFileType}
        kind = kinds.get(self.get("general.file_type", int))
        return f"{name}:{kind}" if kind else name

    @property
    def family(self) -> type[Config]:
        return FAMILIES[self.config["model_type"]]

    @cached_property
    def config(self) -> dict[str, Any]:
        """The fields of a `config.json` for this file."""
        kind = self.get("general.architecture", str)
        has_experts = self.get(f"{kind}.expert_count", int | float, 0) > 1
        model_type = gguf_model_type(kind, has_experts)
        if not model_type:
            raise BadFile(f"{self.path} has the architecture {kind!r}. {USE_A_FAMILY}")
        if "token_embd.weight" not in self.tensors:
            raise BadFile(f"{self.path} has no token_embd.weight. Give a whole model, not an adapter or vocabulary.")
        has_ollamas_keys = any(f"{kind}.{key}" in self._fields for key in _OLLAMA_KEYS)
        if has_ollamas_keys or any(name.startswith(_OLLAMA_TENSORS) for name in self.tensors):
            raise BadFile(
                f"{self.path} is in Ollama's own layout, which lacks some of the model's settings."
                " Use a GGUF file that was made for llama.cpp, or the model's Hugging Face checkpoint."
            )
        stated = _CONFIG_FIELDS | FAMILIES[model_type].gguf_fields
        values = {
            name: self.setting(key, int | float | list if key in _BY_LAYER else int | float)
            for key, name in stated.items()
        }
        fields = {name: value for name, value in values.items() if value}
        heads = fields.get("num_attention_heads", 1)
        dim = fields.setdefault("head_dim", fields.get("hidden_size", 0) // heads)
        fields.setdefault("num_key_value_heads", heads)
        fields.setdefault("rope_theta", 10000.0)  # llama.cpp's default for every model.
        fields |= {
            "model_type": model_type,
            "vocab_size": int(self.tensors["token_embd.weight"].shape[-1]),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": "blk.0.attn_output.bias" in self.tensors,
            "partial_rotary_factor": self.get(f"{kind}.rope.dimension_count", int, dim) / (dim or 1),
            "rope_scaling": self._rope_scaling(),
        }
        if fields["partial_rotary_factor"] != 1 and FAMILIES[model_type].gguf_permutes_qk:
            raise BadFile(
                f"{self.path} has a partial_rotary_factor in interleaved RoPE. Use its Hugging Face checkpoint."
            )
        return FAMILIES[model_type].from_gguf(fields, self)

    def _rope_scaling(self) -> dict[str, Any] | None:
        stated = {name: self.setting(f"rope.scaling.{key}") for key, name in _ROPE_FIELDS.items()}
        rope = {name: value for name, value in stated.items() if value is not None}
        for tensor in ROPE_TENSORS.keys() & self.tensors.keys():
            numbers = self.tensors[tensor].data
            rope[ROPE_TENSORS[tensor]] = numbers.tolist() if numbers.size <= _MAX_DIVISORS else None
        if "long_factor" in rope:
            return rope | {"rope_type": "longrope", "attention_factor": self.setting("rope.scaling.attn_factor")}
        if "divisors" in rope:  # Llama 3's or Gemma 4's rule, worked out for each frequency.
            return rope | {"rope_type": "divisors"}
        factor = rope.get("factor") or self.setting("rope.scale_linear")
        method = self.setting("rope.scaling.type", str, "linear")
        return rope | {"rope_type": method, "factor": factor, "mscale": 1.0} if factor and method != "none" else None


def _open(path: Path) -> _BoundedReader:
    if not path.is_file():
        raise BadFile(f"{path} is missing. Put all of the model's files in one folder.")
    try:
        reader = _BoundedReader(path)
        reader.check_tensors()
    except Exception as error:  # A foreign header can make the library raise anything.
        raise BadFile(f"Cannot read {path} as GGUF ({first_line(error)}). Download it again.") from error
    return reader
