"""A GGUF file's tensors, under a Hugging Face checkpoint's names and in its order of rows."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from aot.checkpoint.gguf_file import FLOATS, GgufFile
from aot.checkpoint.reader import Checkpoint, Origin
from aot.quant.formats import FORMATS, Coded, Format
from runtime.format.layout import GROUP, MOE_BLOCK, MOST_EXPERTS
from runtime.system.files import BadFile

_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": f"{MOE_BLOCK}.gate",
}
_OF_EXPERTS = {"gate": "w1", "up": "w3", "down": "w2"}
_ONE, _NOUGHT = b"\x00\x3c", b"\x00\x00"  # In f16.
_K_UNITS = _ONE + _NOUGHT + bytes([1] * 4 + [0] * 4 + [1] * 4)
# Our format for a type's codes, and the start of a block whose scales are all 1. The library then gives its levels.
_HELD = {
    "Q4_0": ("int4_even", _ONE),
    "Q4_1": ("int4_offset32", _ONE + _NOUGHT),
    "Q5_0": ("int5", _ONE),
    "Q5_1": ("int5_offset32", _ONE + _NOUGHT),
    "Q8_0": ("int8", _ONE),
    "IQ4_NL": ("int4_wide", _ONE),
    "IQ4_XS": ("int4_wide", _ONE + b"\xaa" * 2 + b"\x11" * 4),
    "Q4_K": ("int4_offset32", _K_UNITS),
    "Q5_K": ("int5_offset32", _K_UNITS),
}
_ROWS_AT_ONCE = 256


class GgufCheckpoint(Checkpoint):
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._tensors = dict(chain(*(_named(*each) for each in file.tensors.items() if each[0] != "rope_freqs.weight")))
        if file.family.fused_projections:  # GGUF's `ffn_up` then holds the gate too.
            self._tensors = {name.replace(".up_proj.", ".gate_up_proj."): each for name, each in self._tensors.items()}
        super().__init__({file.path: []})

    def _origin(self, name: str) -> Origin | None:
        if name not in self or (kind := self._tensors[name].tensor_type).name in FLOATS:
            return None
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        return Origin(kind.name, 8 * size / weights, FORMATS[_HELD[kind.name][0]] if kind.name in _HELD else None)

    def _add_part(self, name: str, whole: str, rows: slice) -> None:
        """Make the part a view of the file, so that the whole is not decoded again for each."""
        self._tensors[name] = self._tensors[whole]._replace(data=self._tensors[whole].data[rows])

    def _names(self, path: Path) -> list[str]:
        return list(self._tensors)

    def _load(self, name: str) -> Tensor:
        kind, rows = self._tensors[name].tensor_type, self._rows(name)
        if kind.name in FLOATS:
            return torch.from_numpy(rows).view(torch.bfloat16) if kind.name == "BF16" else torch.from_numpy(rows)
        try:
            return torch.from_numpy(gguf.dequantize(rows, kind))
        except NotImplementedError:
            raise BadFile(f"{self._file.path} has {kind.name} weights. Use a file such as its Q4_K_M.") from None

    def _coded(self, name: str, form: Format) -> Coded:
        kind, rows, codes, scales = self._tensors[name].tensor_type, self._rows(name), [], []
        units = np.frombuffer(_HELD[kind.name][1], np.uint8)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            blocks = (some := rows[start : start + _ROWS_AT_ONCE]).reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
            scales.append(torch.from_numpy(_scales(blocks[:, : len(units)].copy(), kind.name)).half())
            blocks[:, : len(units)] = units
            levels = torch.from_numpy(gguf.dequantize(some, kind))
            if form.levels:
                levels = levels - form.levels[0] if form.is_even else torch.bucketize(levels, torch.tensor(form.levels))
            codes.append(levels.to(form.dtype))
        return Coded(torch.cat(codes), torch.cat(scales).view(len(rows), -1), form)

    def _rows(self, name: str) -> np.ndarray:
        """A copy. llama.cpp's Llama turns neighbouring numbers of a head together, and ours turns its two halves."""
        data, config = self._tensors[name].data, self._file.config
        is_paired = self._file.family.gguf_permutes_qk and re.search(r"\.[qk]_proj\.", name)
        if not is_paired or len(data) % (dim := int(config["head_dim"])):
            return np.array(data)
        return data[np.arange(len(data)).reshape(-1, dim // 2, 2).swapaxes(1, 2).flatten()]


def _named(name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    """A file stacks a layer's experts, or if it is an early one, numbers them."""
    if not (match := re.fullmatch(r"blk\.(\d+)\.ffn_(gate|up|down)(?:_exps|\.(\d+))\.weight", name)):
        yield _renamed(name), tensor
        return
    if not match[3] and (tensor.data.ndim != 3 or len(tensor.data) > MOST_EXPERTS):
        raise BadFile(f"The GGUF file's {name} is not a stack of up to {MOST_EXPERTS} experts. Download it again.")
    for expert, data in [(match[3], tensor.data)] if match[3] else enumerate(tensor.data):
        yield (
            f"model.layers.{match[1]}.{MOE_BLOCK}.experts.{expert}.{_OF_EXPERTS[match[2]]}.weight",
            tensor._replace(data=data),
        )


def _renamed(name: str) -> str:
    if not (match := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(\w+)", name)):
        return name
    layer, part, ending = match.groups()
    return f"{f'model.layers.{layer}.' if layer else ''}{_NAMES.get(part, part)}.{ending}"


def _scales(starts: np.ndarray, kind: str) -> np.ndarray:
    """Each group's scale, and any offset. In a block of several groups they are products, which f16 then rounds."""
    if kind in ("Q4_K", "Q5_K"):
        scales, offsets = gguf.quants.Q4_K.get_scale_min(starts[:, 4:])
        both = starts[:, :4].view(np.float16).astype(np.float32)
        return np.stack([both[:, :1] * scales, -both[:, 1:] * offsets], -1)
    if kind == "IQ4_XS":
        groups = np.arange(256 // GROUP)
        high, low = starts[:, 2:4].view(np.uint16) >> 2 * groups & 3, starts[:, 4:].view(np.uint32) >> 4 * groups & 15
        return starts[:, :2].view(np.float16).astype(np.float32) * (high * 16 + low - 32)
    return starts.view(np.float16)
