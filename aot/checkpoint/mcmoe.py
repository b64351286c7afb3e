"""Reads MC-MoE's `qmodel.pt`: a dict for each module, with a float `weight`, or HQQ's packed codes and `meta`.

A matrix's codes, row after row, are cut into groups that share a scale and a zero point. The groups are cut into as
many slabs as a word has room for, and a word of `W_q` holds one code of each slab, the first highest.
"""

import math
import reprlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aot.checkpoint.pickles import check_saved, load_saved, plain_tensors
from aot.checkpoint.reader import FLOAT_TYPES, Checkpoint, QuantInfo
from aot.quant.formats import FORMATS, Format, QuantizedMatrix
from runtime.format.layout import GROUP
from runtime.system.files import BadFile

# A word's type, the bits that each code takes in it, and the codes' own bits.
_PACKINGS = {
    **{f"{bits}bit_u8": (torch.uint8, bits, (bits,)) for bits in (1, 2, 4)},
    "3bit_32": (torch.int32, 3, (3,)),
    "8bit_u8": (torch.uint8, 8, (5, 6, 8)),
}
_UNSUPPORTED_OPTIONS = ("view_as_float", "quant_scale", "quant_zero")


class _HqqMatrix(NamedTuple):
    words: Tensor
    scales: Tensor
    zeros: Tensor
    bits: int
    slot_bits: int  # What each code takes in a word.
    shape: tuple[int, int]

    def codes(self) -> Tensor:
        slabs = reversed(range(8 * self.words.itemsize // self.slot_bits))
        codes = torch.cat([(self.words >> self.slot_bits * slab & 2**self.bits - 1).to(torch.uint8) for slab in slabs])
        return codes[: len(self.scales)].view(self.shape)


class McMoeCheckpoint(Checkpoint):
    has_f16_tables = True

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            check_saved(path)
            modules = {name: dict(each) for name, each in load_saved(path).items()}
            named = {".".join([module, key]): each for module in modules for key, each in modules[module].items()}
            self._tensors = dict[str, Tensor | _HqqMatrix](plain_tensors(named, path))
        except Exception as error:  # A foreign file can make the unpickler raise anything.
            raise BadFile(f"{path} is damaged, or holds more than MC-MoE saves. Copy it again.") from error
        for module, fields in modules.items():
            if "W_q" in fields:
                self._tensors.setdefault(f"{module}.weight", self._checked(module, fields["W_q"], fields.get("meta")))
                self._tensors.pop(f"{module}.W_q", None)
        super().__init__({path: []}, list(self._tensors))

    def _quant_info(self, name: str) -> QuantInfo | None:
        packed = self._tensors.get(name)
        if not isinstance(packed, _HqqMatrix):
            return None
        group_size = math.gcd(packed.words.shape[1], packed.shape[1], 4 * GROUP)  # So many inputs surely share a scale.
        bits = 8 * (packed.words.nbytes + packed.scales.nbytes + packed.zeros.nbytes) / math.prod(packed.shape)
        return QuantInfo(f"{packed.bits}-bit MC-MoE", bits, FORMATS.get(f"int{packed.bits}_zero{group_size}"))

    def _load(self, name: str) -> Tensor:
        packed = self._tensors[name]
        if not isinstance(packed, _HqqMatrix):
            return packed
        groups = packed.codes().view(len(packed.scales), -1)
        return (groups - packed.zeros.float()).mul_(packed.scales.float()).view(packed.shape)

    def _load_quantized(self, name: str, fmt: Format) -> QuantizedMatrix:
        packed = self._tensors[name]
        assert isinstance(packed, _HqqMatrix)
        qparams = torch.cat([packed.scales, packed.zeros.float() + fmt.values[0]], 1).half()
        qparams = qparams.repeat_interleave(packed.words.shape[1] // fmt.inputs_per_scale, 0).view(packed.shape[0], -1)
        return QuantizedMatrix((packed.codes().short() + fmt.values[0]).to(fmt.dtype), qparams, fmt)

    def _checked(self, module: str, words: Any, meta: Any) -> _HqqMatrix:
        with suppress(LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError):
            option = next(filter(meta.get, _UNSUPPORTED_OPTIONS), "axis" if meta["axis"] != 1 else None)
            if option:
                raise BadFile(
                    f"{module} in {self._path} has {option} = {reprlib.repr(meta[option])}, which is not supported."
                    " Save the model with MC-MoE's own settings, or give its float weights --expert-bits."
                )
            dtype, slot_bits, widths = _PACKINGS[meta["packing"]]
            rows, inputs = map(int, meta["shape"])
            group_size = words.shape[1]
            tensors = plain_tensors(meta, self._path)
            scales, zeros = tensors["scale"], tensors["zero"]
            slabs = 8 * dtype.itemsize // slot_bits
            if (
                meta["nbits"] in widths
                and min(rows, inputs) > 0
                and (words.dtype, words.shape) == (dtype, (-(-len(scales) // slabs), group_size))
                and scales.shape == zeros.shape == (rows * inputs / group_size, 1)
                and scales.dtype in FLOAT_TYPES
                and not zeros.is_complex()
            ):
                return _HqqMatrix(words, scales, zeros, int(meta["nbits"]), slot_bits, (rows, inputs))
        raise BadFile(f"The codes of {module} in {self._path} do not fit their meta. Copy the file again.")
