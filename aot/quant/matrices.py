"""Small operations on a checkpoint's matrices, which packing and calibration share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aot.quant.formats import Format
from aot.quant.quantize import quantize
from aot.quant.scaling import Scaling
from runtime.format.layout import GROUP, round_up
from runtime.system.errors import IngotError

PackedWeights = tuple[Tensor, Tensor | None]  # A Linear's weight and scales, or those of some of its row blocks.


def join_rows(parts: Sequence[Tensor], is_gated: bool) -> Tensor:
    """Fuse projections into one matrix. The rows of a gate and an up projection alternate."""
    if len(parts) == 1:
        return parts[0]
    return torch.stack(list(parts), 1).flatten(0, 1) if is_gated else torch.cat(list(parts))


def split_rows(whole: Tensor, counts: Sequence[int], is_gated: bool) -> Sequence[Tensor]:
    return (whole[0::2], whole[1::2]) if is_gated else whole.split(list(counts))


def padded(tensor: Tensor, *shape: int) -> Tensor:
    gaps = [gap for size, wanted in zip(tensor.shape, shape, strict=True) for gap in (wanted - size, 0)]
    return torch.nn.functional.pad(tensor, gaps[::-1])


def check_finite(name: str, weights: Tensor, kind: str = "f16") -> None:
    if not weights.abs().max() <= torch.finfo(torch.float32 if kind == "f32" else torch.float16).max:
        raise IngotError(
            f"The weights of {name} are not finite, or too large for {kind}."
            " Download the checkpoint again, or use --quantization none --precision f32."
        )


def fake_quantize(matrix: Tensor, fmt: Format, scaling: Scaling | None = None) -> Tensor:
    """Quantize a matrix of any width, and dequantize it to f32."""
    rows, inputs = matrix.shape
    whole = padded(matrix.float(), rows, round_up(inputs, GROUP))
    rounded = scaling.dequantize(scaling.quantize(whole, fmt)) if scaling else quantize(whole, fmt).dequantize()
    return rounded[:, :inputs]
