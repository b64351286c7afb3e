"""GPTQ and AWQ checkpoints, whose projections are codes in i32 words, with scales and zero points.

Their own libraries read these only into GPU kernels, so the words are taken apart here.

    method  qweight                   qzeros                      a word holds
    GPTQ    [in * bits / 32, out]     [groups, out * bits / 32]   a stream of bits, lowest first
    AWQ     [in, out / 8]             [groups, out / 8]           eight rows: the even ones, then the odd ones
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aot.checkpoint.reader import FLOAT_TYPES, Checkpoint, Origin
from aot.quant.formats import FORMATS, Coded, Format
from runtime.format.layout import GROUP
from runtime.system.files import BadFile

_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Of each of a word's rows.


class PackedCheckpoint(Checkpoint):
    """Each packed projection has a `weight`, as in a float checkpoint."""

    def __init__(self, files: dict[Path, list[str]], settings: dict[str, Any]) -> None:
        super().__init__(files)
        self._is_awq = str(settings["quant_method"]).lower() == "awq"
        is_v2 = str(settings.get("checkpoint_format")).lower() == "gptq_v2"
        self._zero_gap = int(not (self._is_awq or is_v2))  # Stored less one.
        self._stems = {f"{stem}weight": stem for name in self if (stem := name.removesuffix("qweight")) != name}
        for name, stem in self._stems.items():
            self._files[name] = self._files[f"{stem}qweight"]
            self._unread -= {stem + part for part in _PARTS}
            self._unread.add(name)
            if f"{stem}bias" in self and not self._load(f"{stem}bias").any():  # AutoGPTQ gave every Linear one.
                self._unread.discard(f"{stem}bias")

    def _origin(self, name: str) -> Origin | None:
        if name not in self._stems:
            return None
        bits, groups = self._layout(name)
        sizes, order = groups.bincount(), groups.argsort(stable=True)
        spans = [span for span in (4, 2, 1) if not (sizes % (span * GROUP)).any()]
        form = FORMATS[f"int{bits}_zero{spans[0] * GROUP}"] if spans else None
        label, size = f"{bits}-bit {'AWQ' if self._is_awq else 'GPTQ'}", bits + (16 + bits) * len(sizes) / len(groups)
        return Origin(label, size, form, tuple(order.tolist()) if form and (groups.diff() < 0).any() else None)

    def _load(self, name: str) -> Tensor:
        if name not in self._stems:
            return super()._load(name)
        codes, zeros, scales, groups = self._parts(name)
        return (codes - zeros.float()[:, groups]) * scales.float()[:, groups]

    def _coded(self, name: str, form: Format) -> Coded:
        codes, zeros, scales, groups = self._parts(name)
        groups, order = groups.sort(stable=True)
        runs, lowest = groups[:: form.span * GROUP], form.values[0]
        numbers = torch.stack([scales.half()[:, runs], zeros.half()[:, runs] + lowest], 2).flatten(1)
        return Coded((codes[:, order].short() + lowest).to(form.dtype), numbers, form)

    def _parts(self, name: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Codes `[out, in]`, zeros and scales `[out, groups]`, and each input's group."""
        (bits, groups), (words, zeros, scales) = self._layout(name), self._stored_parts(name)
        if self._is_awq:
            codes, zeros = (
                _fields(each, 4).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1) for each in (words, zeros)
            )
            return codes.T, zeros.T, scales.T, groups
        return _fields(words.T, bits), (_fields(zeros, bits).T + self._zero_gap) & 2**bits - 1, scales.T, groups

    def _stored_parts(self, name: str) -> list[Tensor]:
        return [self.stored(self._stems[name] + part) for part in _PARTS[:3]]

    def _layout(self, name: str) -> tuple[int, Tensor]:
        """The bits, and each input's group. The shapes tell them, also where projections differ."""
        (words, zeros, scales), listed = self._stored_parts(name), f"{self._stems[name]}g_idx"
        are_words = words.dtype == zeros.dtype == torch.int32 and scales.dtype in FLOAT_TYPES
        if are_words and all(each.ndim == 2 and each.numel() for each in (words, zeros, scales)):
            count, rows = scales.shape
            bits = 32 * zeros.shape[1] // rows
            inputs = len(words) if self._is_awq else 32 * len(words) // (bits or 1)
            expected = (inputs, rows / 8) if self._is_awq else (inputs * bits / 32, rows)
            groups = self.stored(listed).long() if listed in self else torch.arange(inputs) // -(-inputs // count)
            if (
                bits in ((4,) if self._is_awq else (2, 3, 4, 8))
                and (words.shape, zeros.shape, groups.shape) == (expected, (count, rows * bits / 32), (inputs,))
                and 0 <= groups.min() <= groups.max() < count
            ):
                return bits, groups
        raise BadFile(
            f"The tensors of {self._stems[name][:-1]} in {self._files[name]} do not fit one another."
            " Download it again, or use the model's float weights."
        )


def _fields(words: Tensor, bits: int) -> Tensor:
    """Each row's stream of bits, as uint8."""
    packed = words.contiguous().view(torch.uint8)
    if bits == 3:
        packed = packed.unflatten(1, (-1, 3)).int()
        packed = packed[..., 0] | packed[..., 1] << 8 | packed[..., 2] << 16
    starts = range(0, 24 if bits == 3 else 8, bits)
    return torch.stack([(packed >> start & 2**bits - 1).to(torch.uint8) for start in starts], 2).flatten(1)
