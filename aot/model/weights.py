"""Fills the model's tensors from a checkpoint and writes them to the weight file, one at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from aot.checkpoint.reader import Checkpoint, QuantInfo
from aot.model import archive
from aot.model.decoder import Decoder, rope_parameter
from aot.model.experts import StackedExperts
from aot.model.linears import Linear, RMSNorm, SparseLinear, is_rule
from aot.progress import bar
from aot.quant.formats import Format, QuantizedMatrix, ZeroKind, pack, unpack
from aot.quant.matrices import PackedWeights, check_finite, join_rows, padded, split_rows
from aot.quant.quantize import quantize
from runtime.format.layout import BLOCK_ROWS, EMBEDDING, FINAL_NORM, GROUP, HEAD
from runtime.format.spec import ModelSpec

Pieces = Iterator[PackedWeights]
Calibrated = Callable[[str], PackedWeights | None]  # By the name of a Linear.

_ROWS_AT_ONCE = 64 * BLOCK_ROWS


def write_weights(
    model: Decoder, checkpoint: Checkpoint | None, path: Path, calibrated: Calibrated | None = None
) -> None:
    """Write the weight file. Without a checkpoint the weights are random."""
    tensors = {name: each for name, each in model.named_buffers() if not is_rule(name)}
    with bar("Packing weights", sum(each.nbytes for each in tensors.values())) as progress:

        def counted() -> Iterator[tuple[str, Tensor]]:
            for name, piece in _pieces(model, checkpoint, calibrated):
                yield name, piece
                progress.update(piece.nbytes)

        archive.write(tensors, counted(), path)
    if checkpoint:
        checkpoint.check_all_read()


def _pieces(
    model: Decoder, checkpoint: Checkpoint | None, calibrated: Calibrated | None
) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor's name and bytes. A large one comes in several pieces, in order."""
    spec = model.spec
    for table, inv_freq in enumerate(spec.rope_tables):
        turns = torch.tensor(inv_freq, dtype=torch.float64) / math.tau
        yield rope_parameter(table), (turns * 2**32).round().long().int()

    def norm_weight(name: str, width: int) -> Tensor:
        weight = checkpoint.read(name, width).float() if checkpoint else torch.ones(width)
        return weight * spec.logit_scale if name == FINAL_NORM else weight

    def packed(name: str, linear: Linear) -> Pieces:
        if not checkpoint:
            return random_pieces(name, linear)
        if calibrated and (codes := calibrated(name)):
            checkpoint.mark_read(*sources(name, spec, checkpoint))
            return iter([codes])
        return _from_checkpoint(name, linear, spec, checkpoint)

    def order(name: str, linear: Linear) -> Tensor:
        """Return a matrix's column order. An expert may have the plain order, beside others that do not."""
        assert checkpoint
        first, (_, inputs) = next(iter(sources(name, spec, checkpoint).items()))
        info = None if linear.order is None else checkpoint.quant_info(first)
        return torch.tensor(info.order if info else range(inputs), dtype=torch.int32)

    for name, stage in spec.matrices.items():
        for norm, width in stage.head_norms.items():
            yield f"{name.rpartition('.')[0]}.qk_norm", norm_weight(norm, width)
    for name, module in model.named_modules():
        if isinstance(module, RMSNorm):
            yield f"{name}.weight", padded(norm_weight(f"model.{name}.weight", module.width), *module.weight.shape)
        elif isinstance(module, Linear):
            if module.bias is not None:
                bias = _assemble(name, "bias", spec, checkpoint).float() if checkpoint else torch.zeros(0)
                yield f"{name}.bias", padded(bias, *module.bias.shape)
            if isinstance(module, StackedExperts):
                yield f"{name}.places", module.directory()[1]
            for part, matrix in module.matrices(name).items():
                if module.order is not None:
                    yield f"{name}.order", order(part, matrix)
                pieces = packed(part, matrix)
                for weight, scales in _in_panels(matrix, pieces) if isinstance(matrix, SparseLinear) else pieces:
                    yield f"{name}.weight", weight
                    if scales is not None:
                        yield f"{name}.scales", scales


def sources(name: str, spec: ModelSpec, checkpoint: Checkpoint) -> dict[str, tuple[int, int]]:
    """Return the checkpoint's tensors that make one of the model's matrices, with their shapes."""
    if stage := spec.matrices.get(name):
        return {f"{part}.weight": (rows, stage.in_features) for part, rows in stage.projections.items()}
    table = checkpoint.table_name(HEAD if name == "lm_head" else EMBEDDING, spec)
    return {table: (spec.vocab_size, spec.hidden_size)}


def _assemble(name: str, tensor: str, spec: ModelSpec, checkpoint: Checkpoint) -> Tensor:
    """Return the weight or the bias of one of our Linears, put together from the checkpoint's."""
    if not (stage := spec.matrices.get(name)):
        return checkpoint.read_top_level(f"{name}.{tensor}", spec)
    inputs = [stage.in_features] if tensor == "weight" else []
    parts = [checkpoint.read(f"{part}.{tensor}", rows, *inputs) for part, rows in stage.projections.items()]
    return join_rows(parts, stage.is_gated)


def kept_format(info: QuantInfo | None, linear: Linear) -> Format | None:
    """Return the format of a checkpoint's codes, if the Linear can keep them without rounding again."""
    if not (info and info.fmt and linear.fmt.quantized and linear.fmt.can_represent(info.fmt)):
        return None
    return info.fmt if bool(info.order) == (linear.order is not None) else None


def _from_checkpoint(name: str, linear: Linear, spec: ModelSpec, checkpoint: Checkpoint) -> Pieces:
    parts, fmt, rows = sources(name, spec, checkpoint), linear.fmt, linear.blocks[0] * BLOCK_ROWS
    kept = {part: own for part in parts if (own := kept_format(checkpoint.quant_info(part), linear))}
    if not kept:
        for each in _rounded(name, linear, _assemble(name, "weight", spec, checkpoint), rows):
            yield pack(*each)
        return
    joined = [
        _whole([*_held(name, linear, checkpoint.read_quantized(part, kept[part], *shape))])
        if part in kept
        else _whole([*_rounded(name, linear, checkpoint.read(part, *shape), shape[0])])
        for part, shape in parts.items()
    ]
    codes, scales = (join_rows(each, linear.gated) for each in zip(*joined, strict=True))
    yield pack(padded(codes, rows, codes.shape[1]), padded(scales, rows, scales.shape[1]), fmt)


def _whole(chunks: Sequence[QuantizedMatrix]) -> PackedWeights:
    scales = [each.scales for each in chunks if each.scales is not None]
    return torch.cat([each.codes for each in chunks]), torch.cat(scales) if scales else None


def _held(name: str, linear: Linear, coded: QuantizedMatrix) -> Iterator[QuantizedMatrix]:
    assert coded.scales is not None
    check_finite(name, coded.scales)
    for start in range(0, len(coded.codes), _ROWS_AT_ONCE):
        yield coded.rows(slice(start, start + _ROWS_AT_ONCE)).to_format(linear.fmt)


def _rounded(name: str, linear: Linear, matrix: Tensor, rows: int) -> Iterator[QuantizedMatrix]:
    width, fmt = linear.blocks[1] * GROUP, linear.fmt
    for start in range(0, rows, _ROWS_AT_ONCE):
        chunk = padded(matrix[start : start + _ROWS_AT_ONCE].float(), min(_ROWS_AT_ONCE, rows - start), width)
        check_finite(name, chunk, fmt.name)
        yield quantize(chunk, fmt) if fmt.quantized else QuantizedMatrix(chunk, None, fmt)


def _in_panels(linear: SparseLinear, pieces: Pieces) -> Pieces:
    """Repack a dense layout's weights in a sparse Linear's panels."""
    codes, scales = _whole([unpack(*each, linear.fmt).to_format(linear.stored_fmt) for each in pieces])
    parts = partial(split_rows, counts=linear.panels.parts, is_gated=linear.gated)
    return linear.panels.pack(parts(codes), None if scales is None else parts(scales))


def random_pieces(name: str, linear: Linear) -> Pieces:
    """Yield random codes, which is far quicker than rounding, scaled so that outputs are about as large as inputs."""
    fmt, (row_blocks, groups) = linear.fmt, linear.blocks
    random = np.random.default_rng(list(name.encode()))
    middle, step = np.mean(fmt.values) if fmt.zero else 0, _ROWS_AT_ONCE // BLOCK_ROWS
    scale = (groups * GROUP * np.mean((np.array(fmt.values) - middle) ** 2)) ** -0.5
    for count in (min(step, row_blocks - start) for start in range(0, row_blocks, step)):
        codes = torch.from_numpy(random.integers(-127, 128, (count, groups, *fmt.block_shape), np.int8))
        if not fmt.quantized:
            yield (codes * float(scale)).to(fmt.dtype), None
            continue
        scales = random.choice([-scale, scale], (count, fmt.scale_rows(groups), BLOCK_ROWS))
        if fmt.zero:
            scales[:, 1::2] = middle if fmt.zero == ZeroKind.POINT else -middle * scales[:, ::2]
        yield codes.view(fmt.dtype), torch.from_numpy(scales).half()
