"""A delta's signs in torch: packing them, and a model that adds them to its base's weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aot.model.reference import ReferenceModel, Tensors
from runtime.format.layout import GROUP

_BYTE_SIGNS = (torch.arange(256)[:, None] >> torch.arange(8) & 1) * 2.0 - 1


def pack_signs(difference: Tensor) -> Tensor:
    """Pack the signs of `[rows, inputs]` as BitDelta's mask, int32 `[inputs / 32, rows]`. Zero counts as positive."""
    bits = functional.pad(difference >= 0, (0, -difference.shape[1] % GROUP)).unflatten(1, (-1, 8)).to(torch.uint8)
    return (bits << torch.arange(8, dtype=torch.uint8)).sum(-1, dtype=torch.uint8).view(torch.int32).T


def unpack_signs(mask: Tensor, inputs: int) -> Tensor:
    packed = mask.T.contiguous().view(torch.uint8)
    return _BYTE_SIGNS.index_select(0, packed.flatten().int()).view(len(packed), -1)[:, :inputs]


class _CompressedMatmul(torch.autograd.Function):
    """Computes `x @ (weight + scales * signs).T`, and keeps only packed signs for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, scales: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        context.save_for_backward(x, scales, weight, mask)
        return x @ unpack_signs(mask, x.shape[-1]).mul_(scales[:, None]).add_(weight).T

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, scales, weight, mask = context.saved_tensors
        signs = unpack_signs(mask, x.shape[-1])
        by_row = (x @ signs.T).mul_(gradients[0]).flatten(0, -2).sum(0)
        return gradients[0] @ signs.mul_(scales[:, None]).add_(weight), by_row, None, None


def compressed(finetune: ReferenceModel, base: ReferenceModel, masks: Tensors, scales: Tensors) -> ReferenceModel:
    """Return the fine-tune with the base's projections plus scaled signs. `scales` is read at each call."""

    def matmul(name: str, x: Tensor) -> Tensor:
        if name not in masks:  # A router.
            return x @ finetune.tensors[f"{name}.weight"].float().T
        weight = base.tensors[f"{name}.weight"]
        y: Tensor = _CompressedMatmul.apply(x, scales[name].expand(len(weight)), weight, masks[name])
        return y

    return ReferenceModel(finetune.spec, finetune.tensors, matmul)
