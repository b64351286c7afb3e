"""Reads a GGUF file's tensors, under a Hugging Face checkpoint's names and in its order of rows."""

import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from aot.checkpoint.gguf_file import FLOATS, ROPE_TENSORS, GgufFile
from aot.checkpoint.mxfp4 import mxfp4_info, mxfp4_matrix
from aot.checkpoint.names import EXPERT_NAMES
from aot.checkpoint.reader import ALL_ROWS, Checkpoint, QuantInfo
from aot.quant.formats import FORMATS, Format, QuantizedMatrix, join_sub_scales
from runtime.format.layout import GROUP, MAX_EXPERTS, MOE_BLOCK, SHARED_EXPERT_GATE
from runtime.format.spec import ModelSpec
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
_ONE, _ZERO = b"\x00\x3c", b"\x00\x00"  # In f16.
_K_HEADER = _ONE + _ZERO + bytes([1] * 4 + [0] * 4 + [1] * 4)


class _Kept(NamedTuple):
    """How a type's codes are kept. With `ones` in place of a block's scales, dequantizing it gives its levels."""

    fmt: str
    ones: bytes
    start: int = 0  # Of the scales, which in Q2_K go on from the block's last four bytes to its first sixteen.


_KEPT_TYPES = {
    "Q4_0": _Kept("int4_even", _ONE),
    "Q4_1": _Kept("int4_offset32", _ONE + _ZERO),
    "Q5_0": _Kept("int5", _ONE),
    "Q5_1": _Kept("int5_offset32", _ONE + _ZERO),
    "Q8_0": _Kept("int8", _ONE),
    "IQ4_NL": _Kept("int4_wide", _ONE),
    "IQ4_XS": _Kept("int4_wide", _ONE + b"\xaa" * 2 + b"\x11" * 4),
    "Q2_K": _Kept("int2_k", _ONE + _ZERO + b"\x01" * 16, -4),
    "Q3_K": _Kept("int3_k", b"\x11" * 8 + b"\xaa" * 4 + _ONE, -14),
    "Q4_K": _Kept("int4_k", _K_HEADER),
    "Q5_K": _Kept("int5_k", _K_HEADER),
    "Q6_K": _Kept("int6_k", b"\x01" * 16 + _ONE, -18),
}
_ROWS_AT_ONCE = 256


class GgufCheckpoint(Checkpoint):
    def __init__(self, file: GgufFile, spec: ModelSpec) -> None:
        self._file, self._spec, names = file, spec, _NAMES | file.family.gguf_tensors
        weights = (each for each in file.tensors.values() if each.name not in ROPE_TENSORS)
        self._tensors = dict(pair for each in weights for pair in _renamed(each, names))
        if file.family.fused_projections:  # GGUF's `ffn_up` then holds the gate too.
            self._tensors = {name.replace(".up_proj.", ".gate_up_proj."): each for name, each in self._tensors.items()}
        super().__init__({file.path: []}, list(self._tensors))
        further = range(len(spec.layers), len(spec.layers) + min(file.setting("nextn_predict_layers", int, 0), 16))
        self.mark_read(*(name for name in self if name.startswith(tuple(f"model.layers.{at}." for at in further))))

    def read(self, name: str, *shape: int, rows: slice = ALL_ROWS) -> Tensor:
        name, shape, rows = self._narrowed(name, shape, rows)
        return super().read(name, *shape, rows=rows)

    def read_quantized(self, name: str, fmt: Format, *shape: int, rows: slice = ALL_ROWS) -> QuantizedMatrix:
        name, shape, rows = self._narrowed(name, shape, rows)
        return super().read_quantized(name, fmt, *shape, rows=rows)

    def _narrowed(self, name: str, shape: tuple[int, ...], rows: slice) -> tuple[str, tuple[int, ...], slice]:
        """Restate the reading of some rows as that of a smaller tensor, so that no others are dequantized."""
        stored = self._tensors.get(name)
        if rows == ALL_ROWS or not stored or self._is_permuted(name) or len(stored.data) != shape[0]:
            return name, shape, rows
        self._add_view(part := f"{name} (some rows)", name, rows)
        return part, (len(range(shape[0])[rows]), *shape[1:]), ALL_ROWS

    def _quant_info(self, name: str) -> QuantInfo | None:
        if name not in self or self._tensors[name].tensor_type.name in FLOATS:
            return None
        kind = self._tensors[name].tensor_type
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if kind.name == "MXFP4":
            return mxfp4_info(self._tensors[name].data.shape[-1] // block_bytes)
        fmt = FORMATS[_KEPT_TYPES[kind.name].fmt] if kind.name in _KEPT_TYPES else None
        return QuantInfo(kind.name, 8 * block_bytes / block_size, fmt)

    def _add_view(self, name: str, whole: str, view: slice | Callable[[Any], Any]) -> None:
        """Slice the mapped file, so that the whole tensor is not dequantized again for each part."""
        tensor = self._tensors[whole]
        data = view(tensor.data) if callable(view) else tensor.data[view]
        if data.shape[-1] * data.itemsize % gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]:
            raise BadFile(
                f"The blocks of {tensor.name} in {self._file.path} cross layers. Use a file such as its Q8_0."
            )
        self._tensors[name] = tensor._replace(data=data)
        self._add_derived(name, whole)

    def _load(self, name: str) -> Tensor:
        kind, data = self._tensors[name].tensor_type, self._tensors[name].data
        if kind.name in FLOATS:
            with warnings.catch_warnings(action="ignore"):  # Torch has no read-only tensors, and a table is not copied.
                tensor = torch.from_numpy(data if re.search("embed_tokens|lm_head", name) else self._rows(name))
            tensor = tensor.view(torch.bfloat16) if kind.name == "BF16" else tensor
            offset = self._spec.offset_of(name)  # llama.cpp's converter adds it.
            return tensor.float() - offset if offset else tensor
        try:
            return torch.from_numpy(gguf.dequantize(self._rows(name), kind))
        except NotImplementedError:
            raise BadFile(f"{self._file.path} has {kind.name} weights. Use a file such as its Q4_K_M.") from None

    def _load_quantized(self, name: str, fmt: Format) -> QuantizedMatrix:
        kind, rows = self._tensors[name].tensor_type, self._rows(name)
        if kind.name == "MXFP4":  # A block is the exponent, and 16 bytes whose low halves come first.
            exponents, pairs = torch.from_numpy(rows).unflatten(1, (-1, 1 + GROUP // 2)).tensor_split([1], 2)
            return mxfp4_matrix(torch.cat([pairs & 15, pairs >> 4], 2).flatten(1), exponents[..., 0], fmt)
        _, ones, start = _KEPT_TYPES[kind.name]
        places = np.arange(start, start + len(ones))
        codes, scales = [], []
        for chunk in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
            blocks = chunk.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
            scales.append(_scales(blocks.take(places, 1), kind.name, fmt))
            blocks[:, places] = np.frombuffer(ones, np.uint8)
            levels = torch.from_numpy(gguf.dequantize(chunk, kind))
            if not fmt.is_uniform:
                levels = torch.bucketize(levels, torch.tensor(fmt.levels))
            elif fmt.levels:
                levels = levels - fmt.levels[0]
            codes.append(levels.to(fmt.dtype))
        return QuantizedMatrix(torch.cat(codes), torch.cat(scales).view(len(rows), -1), fmt)

    def _rows(self, name: str) -> np.ndarray:
        """Copy a tensor's rows, undoing the permutation of Q and K that llama.cpp makes for its interleaved RoPE."""
        data = self._tensors[name].data
        dim = int(self._file.config["head_dim"])
        if self._is_permuted(name) and len(data) % dim == 0:
            return data[np.arange(len(data)).reshape(-1, dim // 2, 2).swapaxes(1, 2).flatten()]
        return np.array(data)

    def _is_permuted(self, name: str) -> bool:
        return self._file.family.gguf_permutes_qk and bool(re.search(r"\.[qk]_proj\.", name))


def _renamed(tensor: Any, names: dict[str, str]) -> Iterator[tuple[str, Any]]:
    """Yield a tensor under its Hugging Face name, or each expert of a stack. Early files number their experts."""
    name = tensor.name
    if match := re.fullmatch(r"blk\.(\d+)\.ffn_(gate|up|down|gate_up)(?:_exps|\.(\d+))\.(weight|bias)", name):
        layer, parts, number, ending = match.groups()
        if not number and (tensor.data.ndim != 2 + (ending == "weight") or len(tensor.data) > MAX_EXPERTS):
            raise BadFile(f"The GGUF file's {name} is not a stack of up to {MAX_EXPERTS} experts. Download it again.")
        stem = f"model.layers.{layer}.{MOE_BLOCK}.experts"
        for expert, data in [(number, tensor.data)] if number else enumerate(tensor.data):
            for part, rows in zip(parts.split("_"), np.array_split(data, parts.count("_") + 1), strict=True):
                yield f"{stem}.{expert}.{EXPERT_NAMES[part]}.{ending}", tensor._replace(data=rows)
    elif match := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)(\.\w+|)", name):
        layer, part, ending = match.groups()
        own = names.get(part + ending, names.get(part, part) + ending)
        if own == f"{SHARED_EXPERT_GATE}.weight":  # It has one row, which is stored as a vector.
            tensor = tensor._replace(data=np.atleast_2d(tensor.data))
        yield f"model.layers.{layer}.{own}" if layer else own, tensor
    else:
        yield name, tensor


def _scales(headers: np.ndarray, kind: str, fmt: Format) -> Tensor:
    """Return each block's scales as `fmt` stores them. Those of IQ4_XS are products, which f16 then rounds."""
    if fmt.sub_block:
        qparams, sub_scales = map(torch.tensor, _super_blocks(headers, kind))
        return join_sub_scales(qparams, sub_scales, fmt)
    if kind == "IQ4_XS":
        groups = np.arange(256 // GROUP)
        high = headers[:, 2:4].view(np.uint16) >> 2 * groups & 3
        low = headers[:, 4:].view(np.uint32) >> 4 * groups & 15
        return torch.from_numpy(headers[:, :2].view(np.float16).astype(np.float32) * (high * 16 + low - 32)).half()
    return torch.from_numpy(headers.view(np.float16))


def _super_blocks(headers: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a K type's f16 qparams and its sub-scales. It subtracts a minimum, where we add an offset."""
    if kind == "Q6_K":
        return headers[:, -2:].view(np.float16), headers[:, :-2].view(np.int8)
    if kind == "Q3_K":
        at = np.arange(16)
        low, high = headers[:, at % 8] >> at // 8 * 4 & 15, headers[:, 8 + at % 4] >> at // 4 * 2 & 3
        return headers[:, -2:].view(np.float16), high * 16 + low - 32
    pairs = (
        (headers[:, 4:] & 15, headers[:, 4:] >> 4) if kind == "Q2_K" else gguf.quants.Q4_K.get_scale_min(headers[:, 4:])
    )
    return headers[:, :4].view(np.float16) * np.array([1, -1], np.float16), np.stack(pairs, -1)
