"""Fills the model's tensors from a checkpoint and writes them to the weight file, one at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aot.checkpoint.reader import ROWS_READ_AT_ONCE, Checkpoint, QuantInfo
from aot.model import archive
from aot.model.decoder import Decoder
from aot.model.experts import StackedExperts
from aot.model.linears import Linear, RMSNorm, SparseLinear, Table, is_rule
from aot.model.step import rope_parameter, vector_parameter
from aot.progress import bar
from aot.quant.formats import Format, QuantizedMatrix, ZeroKind, pack, read_qparams, unpack
from aot.quant.matrices import PackedWeights, check_finite, join_rows, padded, split_rows
from aot.quant.parts import join_parts, views
from aot.quant.quantize import quantize, store_qparams
from aot.quant.scaling import Scaling
from runtime.format.layout import BLOCK_ROWS, EMBEDDING, GROUP, HEAD, round_up
from runtime.format.spec import ModelSpec

Pieces = Iterator[PackedWeights]

_ROWS_AT_ONCE = 64 * BLOCK_ROWS


class Calibrated(NamedTuple):
    """What a calibration found, by the name of a matrix. One that has no codes yet is rounded to nearest."""

    scalings: Mapping[str, Scaling] = {}
    codes: Callable[[str], PackedWeights | None] = lambda _: None


UNCALIBRATED = Calibrated()


def write_weights(
    model: Decoder, checkpoint: Checkpoint | None, path: Path, calibrated: Calibrated = UNCALIBRATED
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


def _pieces(model: Decoder, checkpoint: Checkpoint | None, calibrated: Calibrated) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor's name and bytes. A large one comes in several pieces, in order."""
    spec = model.spec
    for table, (inv_freq, long_inv_freq, _) in enumerate(spec.rope_tables):
        turns = torch.tensor(inv_freq + long_inv_freq, dtype=torch.float64) / math.tau
        yield rope_parameter(table), (turns * 2**32).round().long().int()

    def vector(name: str, width: int) -> Tensor:
        return spec.effective(name, checkpoint.read(name, width).float() if checkpoint else torch.ones(width))

    def packed(name: str, linear: Linear, scaling: Scaling | None) -> Pieces:
        if not checkpoint:
            return (each[:2] for each in random_pieces(name, linear))
        if codes := calibrated.codes(name):
            checkpoint.mark_read(*sources(name, spec, checkpoint))
            return iter([codes])
        return _Packer(name, linear, spec, checkpoint, scaling).pieces()

    def order(name: str, linear: Linear) -> Tensor:
        """Return a matrix's column order. An expert may have the plain order, beside others that do not."""
        assert checkpoint
        first, (_, inputs) = next(iter(sources(name, spec, checkpoint).items()))
        info = None if linear.order is None else checkpoint.quant_info(first)
        return torch.tensor(info.order if info else range(inputs), dtype=torch.int32)

    for name, stage in spec.matrices.items():
        for norm, width in stage.head_norms.items():
            yield f"{name.rpartition('.')[0]}.qk_norm", vector(norm, width)
    for layer, vectors in spec.layer_vectors.items():
        for name, width in vectors.items():
            yield f"layers.{layer}.{vector_parameter(name)}", padded(vector(name, width), round_up(width, GROUP))
    for name, module in model.named_modules():
        if isinstance(module, RMSNorm):
            yield f"{name}.weight", padded(vector(f"model.{name}.weight", module.width), *module.weight.shape)
        elif isinstance(module, Linear):
            if isinstance(module, StackedExperts):
                yield f"{name}.places", module.directory()[1]
            for part, matrix in module.matrices(name).items():
                if matrix.bias is not None:
                    bias = _bias(part, spec, checkpoint).float() if checkpoint else torch.zeros(0)
                    yield f"{name}.bias", padded(bias, *matrix.bias.shape)
                if module.order is not None:
                    yield f"{name}.order", order(part, matrix)
                scaling = None
                if matrix.input_scales is not None:
                    scaling = calibrated.scalings.get(part)
                    yield (
                        f"{name}.input_scales",
                        scaling.input_scales if scaling else torch.ones(len(matrix.input_scales)),
                    )
                pieces = packed(part, matrix, scaling)
                for weight, scales in _in_panels(matrix, pieces) if isinstance(matrix, SparseLinear) else pieces:
                    yield f"{name}.weight", weight
                    if scales is not None:
                        yield f"{name}.scales", scales


def sources(name: str, spec: ModelSpec, checkpoint: Checkpoint) -> dict[str, tuple[int, int]]:
    """Return the checkpoint's tensors that make one of the model's matrices, with their shapes."""
    if stage := spec.matrices.get(name):
        return {f"{part}.weight": (rows, stage.in_features) for part, rows in stage.projections.items()}
    if width := spec.layer_tables.get(name):
        return {f"model.{name}.weight": (spec.vocab_size, width)}
    table = checkpoint.table_name(HEAD if name == "lm_head" else EMBEDDING, spec)
    return {table: (spec.vocab_size, spec.hidden_size)}


def _bias(name: str, spec: ModelSpec, checkpoint: Checkpoint) -> Tensor:
    """Return the bias of one of our Linears, put together from the checkpoint's."""
    if not (stage := spec.matrices.get(name)):
        return checkpoint.read(f"{name}.bias")
    return join_rows(
        [checkpoint.read(f"{part}.bias", rows) for part, rows in stage.projections.items()], stage.is_gated
    )


def kept_format(info: QuantInfo | None, linear: Linear, fmt: Format) -> Format | None:
    """Return the format of a checkpoint's codes, if the Linear can keep them in `fmt` without rounding again."""
    if not (info and info.fmt and fmt.quantized and fmt.can_represent(info.fmt)) or linear.storage.is_scaled:
        return None
    return info.fmt if bool(info.order) == (linear.order is not None) else None


@dataclass
class _Packer:
    """Packs one matrix from a checkpoint: its codes where those can be kept, and else its floats, rounded."""

    name: str
    linear: Linear
    spec: ModelSpec
    checkpoint: Checkpoint
    scaling: Scaling | None

    def pieces(self) -> Pieces:
        if self.name not in self.spec.matrices and not isinstance(self.linear, Table):  # One that only a head has.
            matrix, rows = self.checkpoint.read(f"{self.name}.weight"), self.linear.blocks[0] * BLOCK_ROWS
            yield from (pack(*each) for each in self._rounded(matrix, self.linear.fmt, rows))
            return
        projections = list(sources(self.name, self.spec, self.checkpoint).items())
        runs = [[each] for each in projections] if len(self.linear.parts) > 1 else [projections]
        for run, fmt, row_blocks in zip(runs, self.linear.storage.formats, self.linear.row_blocks, strict=True):
            yield from self._run(dict(run), fmt, row_blocks * BLOCK_ROWS)

    def _run(self, projections: dict[str, tuple[int, int]], fmt: Format, rows: int) -> Pieces:
        """Pack projections that share a format, padded to so many rows."""
        read, gated = self.checkpoint, self.linear.gated
        kept = {each: own for each in projections if (own := kept_format(read.quant_info(each), self.linear, fmt))}
        if isinstance(self.linear, Table):
            yield from self._table(*next(iter(projections.items())), next(iter(kept.values()), None), fmt, rows)
            return
        if not kept:
            floats = [read.read(name, *shape) for name, shape in projections.items()]
            yield from (pack(*each) for each in self._joined(floats, fmt, rows))
            return
        joined = [
            _whole([*self._held(read.read_quantized(each, kept[each], *shape), fmt)])
            if each in kept
            else _whole([*self._rounded(read.read(each, *shape), fmt, shape[0])])
            for each, shape in projections.items()
        ]
        codes, scales = (join_rows(each, gated) for each in zip(*joined, strict=True))
        yield pack(padded(codes, rows, codes.shape[1]), padded(scales, rows, scales.shape[1]), fmt)

    def _joined(self, floats: Sequence[Tensor], fmt: Format, rows: int) -> Iterator[QuantizedMatrix]:
        """Round projections as one matrix. A gate and an up are large, so they are joined some rows at a time."""
        if not self.linear.gated:
            yield from self._rounded(join_rows(floats, False), fmt, rows)
            return
        for start in range(0, rows, _ROWS_AT_ONCE):
            pairs = join_rows([each[start // 2 : (start + _ROWS_AT_ONCE) // 2] for each in floats], True)
            yield from self._rounded(pairs, fmt, min(_ROWS_AT_ONCE, rows - start))

    def _table(self, name: str, shape: tuple[int, int], kept: Format | None, fmt: Format, rows: int) -> Pieces:
        """Pack a table some rows at a time, since a whole one can take gigabytes as floats."""
        for start in range(0, rows, ROWS_READ_AT_ONCE):
            some, count = slice(start, start + ROWS_READ_AT_ONCE), min(ROWS_READ_AT_ONCE, rows - start)
            if kept:
                codes, scales = _whole(
                    [*self._held(self.checkpoint.read_quantized(name, kept, *shape, rows=some), fmt)]
                )
                assert scales is not None
                yield pack(padded(codes, count, codes.shape[1]), padded(scales, count, scales.shape[1]), fmt)
            else:
                yield from (pack(*x) for x in self._rounded(self.checkpoint.read(name, *shape, rows=some), fmt, count))

    def _held(self, coded: QuantizedMatrix, fmt: Format) -> Iterator[QuantizedMatrix]:
        for chunk in _chunks(coded):
            assert chunk.scales is not None
            check_finite(self.name, read_qparams(chunk.scales, chunk.fmt))
            yield chunk.to_format(fmt)

    def _rounded(self, matrix: Tensor, fmt: Format, rows: int) -> Iterator[QuantizedMatrix]:
        width, round_to = self.linear.blocks[1] * GROUP, self.scaling.quantize if self.scaling else quantize
        for start in range(0, rows, _ROWS_AT_ONCE):
            chunk = padded(matrix[start : start + _ROWS_AT_ONCE].float(), min(_ROWS_AT_ONCE, rows - start), width)
            check_finite(self.name, chunk, fmt.name)
            yield round_to(chunk, fmt) if fmt.quantized else QuantizedMatrix(chunk, None, fmt)


def _chunks(coded: QuantizedMatrix) -> Iterator[QuantizedMatrix]:
    return (coded.rows(slice(start, start + _ROWS_AT_ONCE)) for start in range(0, len(coded.codes), _ROWS_AT_ONCE))


def _whole(chunks: Sequence[QuantizedMatrix]) -> PackedWeights:
    scales = [each.scales for each in chunks if each.scales is not None]
    return torch.cat([each.codes for each in chunks]), torch.cat(scales) if scales else None


def _in_panels(linear: SparseLinear, pieces: Pieces) -> Pieces:
    """Repack a dense layout's weights in a sparse Linear's panels."""
    dense = (unpack(*each) for each in views(*join_parts([*pieces]), linear.parts, linear.blocks[1]))
    codes, scales = _whole([chunk.to_format(linear.stored_fmt) for each in dense for chunk in _chunks(each)])
    parts = partial(split_rows, counts=linear.panels.parts, is_gated=linear.gated)
    return linear.panels.pack(parts(codes), None if scales is None else parts(scales))


def random_pieces(name: str, linear: Linear) -> Iterator[tuple[Tensor, Tensor | None, Format]]:
    """Yield random codes, which is far quicker than rounding, scaled so that outputs are about as large as inputs."""
    random, groups, step = np.random.default_rng(list(name.encode())), linear.blocks[1], _ROWS_AT_ONCE // BLOCK_ROWS
    for fmt, first, end in linear.parts:
        middle = float(np.mean(fmt.values)) if fmt.zero else 0
        scale = (groups * GROUP * np.mean((np.array(fmt.values) - middle) ** 2)) ** -0.5
        for count in (min(step, end - start) for start in range(first, end, step)):
            codes = torch.from_numpy(random.integers(-127, 128, (count, groups, *fmt.block_shape), np.int8))
            if not fmt.quantized:
                yield (codes * float(scale)).to(fmt.dtype), None, fmt
                continue
            shape = (count * BLOCK_ROWS, groups * GROUP // fmt.inputs_per_scale)
            scales = torch.from_numpy(random.choice([scale if fmt.zero else -scale, scale], shape))
            zeros = torch.full(shape, middle if fmt.zero == ZeroKind.POINT else -middle * scale)
            stored = store_qparams(torch.stack([scales, zeros][: fmt.num_qparams], -1), fmt)
            yield codes.view(fmt.dtype), stored.view(count, BLOCK_ROWS, -1).transpose(1, 2), fmt
