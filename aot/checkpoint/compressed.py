"""Reads compressed-tensors' packed integers, as in W4A16 checkpoints. They are GPTQ's codes in another layout.

weight_packed           weight_scale     weight_zero_point, if any     weight_shape
[out, in * bits / 32]   [out, groups]    [out * bits / 32, groups]     out and in
"""

import torch
from torch import Tensor

from aot.checkpoint.gptq_awq import GptqAwqCheckpoint, unpack_words
from aot.checkpoint.reader import FLOAT_TYPES


class CompressedCheckpoint(GptqAwqCheckpoint):
    parts = ("weight_packed", "weight_zero_point", "weight_scale", "weight_g_idx", "weight_shape")
    label = "compressed-tensors"

    def _unpacked(self, name: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        bits, g_idx, packed, zeros, scales = self._checked(name)
        if zeros.numel():
            zeros = unpack_words(zeros.T, bits).T[: len(scales)]
        else:
            zeros = torch.full(scales.shape, 2 ** (bits - 1))
        return unpack_words(packed, bits)[:, : len(g_idx)], zeros, scales, g_idx

    def _checked(self, name: str) -> tuple[int, Tensor, Tensor, Tensor, Tensor]:
        """Symmetric weights have no zeros. Unused group indices may be stored as -1."""
        names = [self._stems[name] + part for part in self.parts]
        absent = torch.zeros(0, dtype=torch.int32)
        packed, zeros, scales, listed, shape = (self.read_raw(each) if each in self else absent for each in names)
        are_words = packed.dtype == zeros.dtype == torch.int32 and scales.dtype in FLOAT_TYPES
        if are_words and shape.shape == (2,) and all(each.ndim == 2 and each.numel() for each in (packed, scales)):
            (rows, groups), inputs = scales.shape, int(shape.long()[1])
            for bits in (8, 4, 2):
                if packed.shape != (rows, -(-inputs * bits // 32)):
                    continue
                g_idx = listed.long() if (listed.long() >= 0).any() else torch.arange(inputs) // -(-inputs // groups)
                has_zeros = not zeros.numel() or zeros.shape == (-(-rows * bits // 32), groups)
                if has_zeros and g_idx.shape == (inputs,) and 0 <= g_idx.min() <= g_idx.max() < groups:
                    return bits, g_idx, packed, zeros, scales
        raise self._misfit(name)
