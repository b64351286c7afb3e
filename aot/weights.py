"""Fills the model's tensors from a checkpoint and writes them to the weight file, one at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from aot import archive
from aot.checkpoint import Checkpoint
from aot.formats import pack, unpack
from aot.model import Decoder, Layer, Linear, RMSNorm, SparseLinear, is_rule
from aot.progress import bar
from aot.quantize import quantize
from runtime.errors import IngotError
from runtime.layout import GROUP, STRIP, projections

Pieces = Iterator[tuple[Tensor, Tensor | None]]  # Of a Linear's weight and scales.

_ROWS_AT_ONCE = 64 * STRIP


def write_weights(model: Decoder, checkpoint: Checkpoint | None, path: Path) -> None:
    """Without a checkpoint the weights are random."""
    tensors = {name: each for name, each in model.named_buffers() if not is_rule(name)}
    with bar("Packing weights", sum(each.nbytes for each in tensors.values())) as progress:

        def counted() -> Iterator[tuple[str, Tensor]]:
            for name, piece in _pieces(model, checkpoint):
                yield name, piece
                progress.update(piece.nbytes)

        archive.write(tensors, counted(), path)
    if checkpoint:
        checkpoint.check_all_read()


def _pieces(model: Decoder, checkpoint: Checkpoint | None) -> Iterator[tuple[str, Tensor]]:
    """Each tensor's bytes, in order; a large one comes in several pieces."""
    turns = torch.tensor(model.config.rope_frequencies, dtype=torch.float64) / math.tau
    yield "rope_turns", (turns * 2**32).round().long().int()

    def gains(name: str, width: int) -> Tensor:
        return checkpoint.read(f"model.{name}.weight", width).float() if checkpoint else torch.ones(width)

    for name, module in model.named_modules():
        if isinstance(module, RMSNorm):
            yield f"{name}.weight", _pad(gains(name, module.width), *module.weight.shape)
        elif isinstance(module, Layer) and module.qk_norm is not None:
            for part in "qk":
                yield f"{name}.qk_norm", gains(f"{name}.self_attn.{part}_norm", model.heads.dim)
        elif isinstance(module, Linear):
            if module.bias is not None:
                bias = _assemble(name, "bias", model, checkpoint).float() if checkpoint else torch.zeros(0)
                yield f"{name}.bias", _pad(bias, *module.bias.shape)
            matrix = _assemble(name, "weight", model, checkpoint) if checkpoint else None
            pieces = random_pieces(name, module) if matrix is None else _packed(name, module, matrix)
            for weight, scales in _in_panels(module, pieces) if isinstance(module, SparseLinear) else pieces:
                yield f"{name}.weight", weight
                if scales is not None:
                    yield f"{name}.scales", scales


def _assemble(name: str, tensor: str, model: Decoder, checkpoint: Checkpoint) -> Tensor:
    """The weight or the bias of one of our Linears, put together from the checkpoint's."""
    layer, _, kind = name.rpartition(".")
    if not layer:
        return checkpoint.outer(f"{name}.{tensor}", model.config)
    linear = projections(asdict(model.config))[kind]
    inputs = [linear.inputs] if tensor == "weight" else []
    parts = [checkpoint.read(f"model.{layer}.{part}.{tensor}", rows, *inputs) for part, rows in linear.rows.items()]
    if len(parts) == 1:
        return parts[0]
    return torch.stack(parts, 1).flatten(0, 1) if linear.is_gated else torch.cat(parts)


def _pad(tensor: Tensor, *shape: int) -> Tensor:
    gaps = [gap for size, wanted in zip(tensor.shape, shape, strict=True) for gap in (wanted - size, 0)]
    return torch.nn.functional.pad(tensor, gaps[::-1])


def _packed(name: str, linear: Linear, matrix: Tensor) -> Pieces:
    rows, width, form = linear.blocks[0] * STRIP, linear.blocks[1] * GROUP, linear.form
    for start in range(0, rows, _ROWS_AT_ONCE):
        chunk = _pad(matrix[start : start + _ROWS_AT_ONCE].float(), min(_ROWS_AT_ONCE, rows - start), width)
        if not chunk.abs().max() <= torch.finfo(torch.float32 if form.name == "f32" else torch.float16).max:
            raise IngotError(
                f"The weights of {name} are not finite, or too large for {form.name}."
                " Download the checkpoint again, or use --quantization none --precision f32."
            )
        yield pack(*quantize(chunk, form), form) if form.quantized else pack(chunk, None, form)


def _in_panels(linear: SparseLinear, pieces: Pieces) -> Pieces:
    """The codes and scales that the dense layout would hold."""
    weights, all_scales = zip(*(unpack(*each, linear.form) for each in pieces), strict=True)

    def parts(chunks: Sequence[Tensor]) -> Sequence[Tensor]:
        whole = torch.cat(list(chunks))
        return (whole[0::2], whole[1::2]) if linear.gated else whole.split(list(linear.panels.parts))

    return linear.panels.pack(parts(weights), parts(all_scales) if linear.form.quantized else None)


def random_pieces(name: str, linear: Linear) -> Pieces:
    """Codes are drawn directly, which is far quicker than rounding. Outputs come out about as large as inputs."""
    form, (strips, groups), random = linear.form, linear.blocks, np.random.default_rng(list(name.encode()))
    spread, step = (groups * GROUP) ** -0.5, _ROWS_AT_ONCE // STRIP
    for blocks in ((min(step, strips - start), groups) for start in range(0, strips, step)):
        codes = torch.from_numpy(random.integers(-127, 128, (*blocks, *form.block_shape), np.int8))
        if form.quantized:
            scales = random.choice([-spread, spread], (*blocks, STRIP)) / (18 if form.levels else 73)
            yield codes.view(form.dtype), torch.from_numpy(scales).half()
        else:
            yield (codes * (spread / 73)).to(form.dtype), None
