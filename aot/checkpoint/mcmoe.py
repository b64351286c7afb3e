"""`qmodel.pt`, as MC-MoE saves it: a dict for each module, with a float `weight`, or packed codes and their `meta`.

A matrix's codes, row after row, are cut into groups that share a scale and a zero point. The groups are cut into as
many slabs as a word has room for, and a word of `W_q` holds one code of each slab, the first highest.
"""

import math
import reprlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aot.checkpoint.pickles import check_saved, plain_tensors
from aot.checkpoint.reader import FLOAT_TYPES, Checkpoint, Origin
from aot.quant.formats import FORMATS, Coded, Format
from runtime.format.layout import GROUP
from runtime.system.files import BadFile

# A word's type, the bits that each code takes in it, and the codes' own bits.
_PACKINGS = {
    **{f"{bits}bit_u8": (torch.uint8, bits, (bits,)) for bits in (1, 2, 4)},
    "3bit_32": (torch.int32, 3, (3,)),
    "8bit_u8": (torch.uint8, 8, (5, 6, 8)),
}
_UNREAD_OPTIONS = ("view_as_float", "quant_scale", "quant_zero")


class _Packed(NamedTuple):
    words: Tensor
    scales: Tensor
    zeros: Tensor
    bits: int
    room: int  # For each code.
    shape: tuple[int, int]

    @property
    def run(self) -> int:
        """Inputs of a row that surely share a scale."""
        return math.gcd(self.words.shape[1], self.shape[1])

    def codes(self) -> Tensor:
        slabs = reversed(range(8 * self.words.itemsize // self.room))
        codes = torch.cat([(self.words >> self.room * slab & 2**self.bits - 1).to(torch.uint8) for slab in slabs])
        return codes[: len(self.scales)].view(self.shape)


class McMoeCheckpoint(Checkpoint):
    has_f16_tables = True

    def __init__(self, path: Path) -> None:
        self._path, self._tensors = path, dict[str, Tensor | _Packed]()
        try:
            check_saved(path)
            modules = {name: dict(each) for name, each in self._unpickle(path).items()}
            named = {".".join([module, key]): each for module in modules for key, each in modules[module].items()}
            self._tensors |= plain_tensors(named, path)
        except Exception as error:  # A foreign file can make the unpickler raise anything.
            raise BadFile(f"{path} is damaged, or holds more than MC-MoE saves. Copy it again.") from error
        for module, fields in modules.items():
            if "W_q" in fields:
                self._tensors.setdefault(f"{module}.weight", self._checked(module, fields["W_q"], fields.get("meta")))
                self._tensors.pop(f"{module}.W_q", None)
        super().__init__({path: []})

    def _origin(self, name: str) -> Origin | None:
        if not isinstance(packed := self._tensors.get(name), _Packed):
            return None
        run, size = math.gcd(packed.run, 4 * GROUP), packed.words.nbytes + packed.scales.nbytes + packed.zeros.nbytes
        form = FORMATS.get(f"int{packed.bits}_zero{run}")
        return Origin(f"{packed.bits}-bit MC-MoE", 8 * size / math.prod(packed.shape), form)

    def _names(self, path: Path) -> list[str]:
        return list(self._tensors)

    def _load(self, name: str) -> Tensor:
        if not isinstance(packed := self._tensors[name], _Packed):
            return packed
        groups = packed.codes().view(len(packed.scales), -1)
        return (groups - packed.zeros.float()).mul_(packed.scales.float()).view(packed.shape)

    def _coded(self, name: str, form: Format) -> Coded:
        packed, lowest = self._tensors[name], form.values[0]
        assert isinstance(packed, _Packed)
        numbers = torch.cat([packed.scales, packed.zeros.float() + lowest], 1).half()
        numbers = numbers.repeat_interleave(packed.words.shape[1] // (form.span * GROUP), 0)
        return Coded((packed.codes().short() + lowest).to(form.dtype), numbers.view(packed.shape[0], -1), form)

    def _checked(self, module: str, words: Any, meta: Any) -> _Packed:
        try:
            if option := next((each for each in _UNREAD_OPTIONS if meta.get(each)), meta["axis"] != 1 and "axis"):
                raise BadFile(
                    f"{module} in {self._path} has {option} = {reprlib.repr(meta[option])}, which is not supported."
                    " Save the model with MC-MoE's own settings, or give its float weights --expert-bits."
                )
            (dtype, room, widths), (rows, inputs) = _PACKINGS[meta["packing"]], map(int, meta["shape"])
            tensors, size = plain_tensors(meta, self._path), words.shape[1]
            scales, zeros = tensors["scale"], tensors["zero"]
            slabs = 8 * dtype.itemsize // room
            if (
                meta["nbits"] in widths
                and min(rows, inputs) > 0
                and (words.dtype, words.shape) == (dtype, (-(-len(scales) // slabs), size))
                and scales.shape == zeros.shape == (rows * inputs / size, 1)
                and scales.dtype in FLOAT_TYPES
                and not zeros.is_complex()
            ):
                return _Packed(words, scales, zeros, int(meta["nbits"]), room, (rows, inputs))
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError):
            pass
        raise BadFile(f"The codes of {module} in {self._path} do not fit their meta. Copy the file again.")
