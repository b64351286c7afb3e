"""Lays a delta's tensors out as the kernels read them, for one Linear at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.format.delta import Delta
from runtime.format.delta_check import head_name
from runtime.format.layout import BLOCK_ROWS, EMBEDDING, FINAL_NORM, GROUP, Field, round_up
from runtime.format.manifest import Base
from runtime.format.spec import ModelSpec
from runtime.format.stages import LinearStage
from runtime.system.errors import IngotError

Array = NDArray[Any]
Record = dict[Field, Array | int]  # Fields that are the same object are stored once.

_ROWS_AT_ONCE = 64 * BLOCK_ROWS


def records(delta: Delta, base: Base, table_format: str) -> Iterator[list[Record]]:
    """Yield each delta buffer's records: one, or one for each expert or vector.

    The delta must have passed `check_fit`.
    """
    spec, head = base.spec, head_name(delta, base)
    embedding = _table(delta, EMBEDDING, table_format) if EMBEDDING in delta.shapes else []
    first, last = _as_embedding(embedding), Record()
    if head:
        arrays = embedding if head == EMBEDDING else _table(delta, head, table_format)
        last |= zip((Field.HEAD, Field.HEAD_SCALES), arrays, strict=False)
        last[Field.HEAD_BLOCKS] = len(arrays[0])
    last |= _vector(delta, spec, FINAL_NORM)
    yield [first | last if spec.tie_word_embeddings else first]
    for stages in spec.linears.values():
        yield [_linear(delta, spec, stage) for stage in stages]
    if not spec.tie_word_embeddings:
        yield [last]
    for name in (f"model.{each}.weight" for each in spec.layer_tables):
        yield [_as_embedding(_table(delta, name, table_format) if name in delta.shapes else [])]
    for vectors in spec.layer_vectors.values():
        yield [_vector(delta, spec, name) for name in vectors]


def _as_embedding(arrays: Sequence[Array]) -> Record:
    return dict(zip((Field.EMBEDDING, Field.EMBEDDING_SCALES), arrays, strict=False))


def _vector(delta: Delta, spec: ModelSpec, name: str | None) -> Record:
    if not name or name not in delta.shapes:
        return {}
    return {Field.NORM_WEIGHT: _padded(spec.effective(name, delta.read(name)), GROUP)}


def _padded(array: Array, *multiples: int) -> Array:
    return np.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)])


def _row_blocks(matrix: Array) -> Array:
    """Cut `[n, rows]` into row blocks, `[rows / BLOCK_ROWS, n, BLOCK_ROWS]`."""
    return np.ascontiguousarray(matrix.reshape(len(matrix), -1, BLOCK_ROWS).swapaxes(0, 1))


def _linear(delta: Delta, spec: ModelSpec, linear: LinearStage) -> Record:
    parts, record = linear.projections, _vector(delta, spec, linear.norm)
    width = round_up(linear.in_features, GROUP)

    def has(suffix: str) -> bool:
        return any(f"{part}.{suffix}" in delta.shapes for part in parts)

    def read(part: str, suffix: str, *absent: int, kind: type = np.float32) -> Array:
        return delta.read(f"{part}.{suffix}") if f"{part}.{suffix}" in delta.shapes else np.zeros(absent, kind)

    def joined(arrays: Sequence[Array]) -> Array:
        """Join the projections' arrays along their last axis, which is the rows, and pad it."""
        axes = arrays[0].shape[:-1]
        whole = np.stack(arrays, -1).reshape(*axes, -1) if linear.is_gated else np.concatenate(arrays, -1)
        return _padded(whole, *[1] * len(axes), GROUP * (2 if linear.is_gated else 1))

    if head_norms := [name for name in linear.head_norms if name in delta.shapes]:
        record[Field.QK_NORM_WEIGHT] = np.stack([spec.effective(each, delta.read(each)) for each in head_norms])
    if has("bias"):
        record[Field.BIAS] = joined([read(part, "bias") for part in parts])
    if has("mask"):
        masks = [read(part, "mask", width // GROUP, rows, kind=np.int32) for part, rows in parts.items()]
        words = _row_blocks(joined(masks))
        record[Field.SIGNS] = np.ascontiguousarray(words[..., None].view(np.uint8).swapaxes(2, 3))
        record[Field.SIGN_SCALES] = joined([np.broadcast_to(read(part, "coeff"), rows) for part, rows in parts.items()])
    if has("A"):  # The parts' ranks follow one another, and each part's rows are 0 at the others'.
        down = _padded(np.concatenate([read(part, "A", linear.in_features, 0) for part in parts], 1), GROUP, BLOCK_ROWS)
        ups, rank = [read(part, "B", 0, rows) for part, rows in parts.items()], down.shape[1]
        starts = np.cumsum([0, *map(len, ups)])
        ups = [np.pad(each, [(at, rank - at - len(each)), (0, 0)]) for each, at in zip(ups, starts, strict=False)]
        record |= {Field.RANK: rank, Field.DOWN: _row_blocks(down), Field.UP: _row_blocks(joined(ups))}
    return record


def _table(delta: Delta, name: str, fmt: str) -> list[Array]:
    """Pack an embedding or LM head as `aot/quant/formats.py` describes: the weights, and scales if they are int8."""
    count, chunks = delta.shapes[name][0], []
    for start in range(0, count, _ROWS_AT_ONCE):
        rows = _padded(delta.read(name, slice(start, min(start + _ROWS_AT_ONCE, count))), BLOCK_ROWS, GROUP)
        if fmt != "f32" and np.abs(rows).max() > np.finfo(np.float16).max:
            raise IngotError(f"{name} in {delta.name} is too large for {fmt}. Use --quantization none --precision f32.")
        chunks.append(pack_table(rows, fmt))
    return [np.concatenate(each) for each in zip(*chunks, strict=True)]


def pack_table(rows: Array, fmt: str) -> list[Array]:
    blocks = rows.reshape(len(rows) // BLOCK_ROWS, BLOCK_ROWS, -1, GROUP)
    if fmt != "int8":
        return [blocks.transpose(0, 2, 3, 1).astype(np.float16 if fmt == "f16" else np.float32, order="C")]
    scales = (np.abs(blocks).max(-1) / 127).astype(np.float16)
    codes = (blocks / np.where(scales == 0, 1, scales.astype(np.float32))[..., None]).round().clip(-127, 127)
    words = codes.astype(np.int8).view(np.int32)
    return [np.ascontiguousarray(words.transpose(0, 2, 3, 1)), np.ascontiguousarray(scales.swapaxes(1, 2))]
