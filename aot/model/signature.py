"""Examples of the step's arguments on the meta device, with the axes that may vary."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from aot.kernels.registry import LOWERINGS
from aot.model.decoder import Decoder
from aot.ops.custom_op import DTYPES
from runtime.format.manifest import NOMINAL_LENGTH, Column, Transition, cache_row
from runtime.format.sparsity import STATS_WIDTH
from runtime.format.split import (
    CACHE,
    DELTAS,
    LOGIT_ROWS,
    METADATA,
    READ_SLOTS,
    STATE_ROWS,
    STATS,
    TENANTS,
    TRANSITIONS,
    WINDOWED,
    Result,
)

Shapes = dict[int, object] | None  # The axes of a tensor that may vary.
Rows = tuple[int, Shapes]  # An example of how many, and whether that varies.
EXAMPLE_ROWS = {METADATA: 5, STATE_ROWS: 4, LOGIT_ROWS: 3}  # Torch freezes an example size of 1.


class Operand(NamedTuple):
    example: Tensor
    shapes: Shapes
    stays_on_device: bool = False


def rows_of(is_decode: bool) -> dict[str, Rows]:
    """Return the length of each argument that others take theirs from."""
    return {name: (1, None) if is_decode else (count, _varying(name)) for name, count in EXAMPLE_ROWS.items()}


def operand(rows: Rows, *width: int, element: str = "i32") -> Operand:
    return Operand(torch.empty(rows[0], *width, dtype=DTYPES[element], device="meta"), rows[1])


def result_operand(result: Result, rows: Mapping[str, Rows]) -> Operand:
    return operand(rows[result.rows], result.width, element=result.element)


def step_arguments(model: Decoder, lowering: str, rows: Mapping[str, Rows]) -> dict[str, Operand]:
    """Return by name every argument that a step of this model can have."""
    is_dynamic, spec, tokens = LOWERINGS[lowering].dynamic_cache_shape, model.spec, rows[METADATA]
    varying = cache(lambda name: _varying(name) if is_dynamic else None)

    def pool(width: int, element: str, name: str) -> Operand:
        """Those that are alike share the name of their size."""
        return operand((NOMINAL_LENGTH, varying(name)), width, element=element)._replace(stays_on_device=True)

    caches = [
        pool(*cache_row(each.head_dim, model.cache_type), f"rows_{each.num_kv_heads}_{bool(each.sliding_window)}")
        for each in spec.cached_layers.values()
    ]
    caches += [pool(each.state_size, "f32", "recurrent_states") for each in spec.delta_nets.values()]
    found = {name: operand(tokens, len(Column)) for name in (METADATA, WINDOWED)}
    found |= {name: operand(rows[name]) for name in (STATE_ROWS, LOGIT_ROWS)}
    found |= {name: operand(each) for name, each in zip(TENANTS, rows.values(), strict=True)}
    found |= {CACHE.format(at): each for at, each in enumerate(caches)}
    for at in range(len(spec.delta_buffers)):
        found[DELTAS.format(at)] = operand((64, _varying(f"words{at}")))._replace(stays_on_device=True)
    found[READ_SLOTS] = operand((NOMINAL_LENGTH, varying("slots")))
    return found | {STATS: operand(tokens, STATS_WIDTH, element="f32"), TRANSITIONS: operand(tokens, len(Transition))}


def _varying(name: str) -> Shapes:
    return {0: torch.export.Dim(name)}
