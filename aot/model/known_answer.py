"""Computes a build's known answer, by running the ops' torch references on the packed weights.

The same pass finds the smoothing that an int8 cache would need.
"""

from collections import defaultdict
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aot.model import archive
from aot.model.decoder import Model
from aot.model.linears import Deltas, Linear, is_rule
from aot.model.smoothing import Smoothing
from aot.model.step import numbered
from aot.ops.inputs import for_each_row
from aot.ops.linear import rms_norm
from runtime.format.batch import Batch, Chunk
from runtime.format.known_answer import KnownAnswer, root_mean_square
from runtime.format.layout import GROUP, round_up
from runtime.format.manifest import PAGE
from runtime.format.sparsity import STATS_WIDTH
from runtime.format.split import (
    CACHE,
    LOGIT_ROWS,
    LOGITS,
    METADATA,
    READ_SLOTS,
    STATE_ROWS,
    STATS,
    TRANSITIONS,
    WINDOWED,
)
from runtime.system import pages
from runtime.system.errors import IngotError

_TOKENS = 9  # A whole tile as a prompt, then one to decode.
_ROUTED_TOKENS, _ROUTED_TRIES = 5, 15  # With experts. That most keep their routes here, and none on a device, is rare.
_COPIES, _COLUMNS = 4, 64
_MARGIN = 5
_FLOOR = 0.01  # Of the logits' size.


def compute_answer(model: Model, weights: Path) -> tuple[KnownAnswer, dict[str, Tensor]]:
    """Return reference logits for some random tokens, with how far from them right kernels may be, and the smoothing.

    How far rounding carries depends on the model. So one batch has four copies of the tokens: exact, with an f16 cache,
    with an int8 cache, and with int8 activations. A tolerance is a multiple of a copy's error, in the median try.
    """
    spec, random = model.spec, np.random.default_rng(0)
    length, count = (_ROUTED_TOKENS, _ROUTED_TRIES) if spec.moe else (_TOKENS, 1)
    tries = random.integers(spec.vocab_size, size=(count, length)).tolist()
    chunks = [Chunk(tokens, range(at * length, (at + 1) * length), length) for at, tokens in enumerate(tries * _COPIES)]
    batch = Batch.causal(chunks, None if spec.has_mixed_windows else spec.sliding_window)
    windowed = batch.with_window(spec.sliding_window).windowed if spec.has_mixed_windows else None
    slots = round_up(len(batch.metadata), PAGE)
    caches = [torch.zeros(2 * each.num_kv_heads * slots, each.head_dim) for each in spec.cached_layers.values()]
    caches += [torch.zeros(1, each.state_size) for each in spec.delta_nets.values()]
    arrays = {METADATA: batch.metadata, READ_SLOTS: batch.read_slots}
    arrays |= dict.fromkeys([STATE_ROWS, LOGIT_ROWS], batch.logit_rows)
    if windowed:
        arrays[WINDOWED] = windowed.metadata
    if spec.delta_nets:  # Torch takes the tokens in order, so one row serves every text.
        arrays[TRANSITIONS] = np.asarray(batch.with_states(defaultdict(int)).transitions)
    values = {name: torch.from_numpy(each) for name, each in arrays.items()} | numbered(CACHE, caches)
    values[STATS], smoothing = torch.zeros(len(batch.metadata), STATS_WIDTH), dict[str, Tensor]()
    _loaded(model, weights, count * length, smoothing)(values)
    copies = values[LOGITS][:, : spec.vocab_size].unflatten(0, (_COPIES, count, length)).numpy()
    if not np.isfinite(copies).all():
        raise IngotError("The model's output is not finite, even in f32. Download the checkpoint again.")
    columns = np.union1d(random.integers(spec.vocab_size, size=_COLUMNS), copies[0, 0].argmax(1))
    exact, *rounded = copies[..., columns]
    worst = (np.median([max(map(root_mean_square, errors)) for errors in each - exact]) for each in rounded)
    of_f16, of_cache, of_int8 = (float(_MARGIN * each) for each in worst)
    floor = _FLOOR * root_mean_square(exact)
    (tokens, expected), *spares = zip(tries, exact.tolist(), strict=True)
    return KnownAnswer(tokens, columns.tolist(), expected, of_f16 + floor, of_int8 + floor, spares, of_cache), smoothing


def _loaded(model: Model, weights: Path, rows: int, smoothing: dict[str, Tensor]) -> Model:
    """Return the model on the mapped weight file, with hooks that round the later copies, of `rows` tokens each."""
    model, file = deepcopy(model), archive.Mapped(weights)
    rules = {name: torch.zeros(each.shape) for name, each in model.named_buffers() if is_rule(name)}
    model.load_state_dict(rules | file.read(dict(model.named_buffers())), assign=True)
    for linear in model.linears.values():
        if linear.fmt.quantized:
            linear.register_forward_pre_hook(partial(_round_to_int8, 3 * rows), with_kwargs=True)
        linear.register_forward_hook(lambda *_: pages.discard(file.memory))  # One matrix stays mapped.

    def round_cache(layer: int, _: Linear, __: Any, qkv: Tensor) -> Tensor:
        qkv = _round_to_f16(rows, qkv)
        if spec := model.spec.cached_layers.get(layer):
            norm_weight = model.get_buffer(f"layers.{layer}.qk_norm") if spec.qk_norm else None
            found = Smoothing(spec, qkv[:rows], norm_weight, model.spec.rms_norm_eps)
            found.round_in_place(qkv[2 * rows : 3 * rows])
            smoothing[f"layers.{layer}.smoothing"] = found.factors
        return qkv

    for layer in model.spec.attentions:
        model.get_submodule(f"layers.{layer}.qkv_proj").register_forward_hook(partial(round_cache, layer))
    return model


def _round_to_int8(
    first: int, linear: Linear, inputs: tuple[Tensor, Deltas], options: dict[str, Any]
) -> tuple[tuple[Tensor, Deltas], Any]:
    """Round the inputs from row `first` on, after the norm and any input scales, as the CPU kernels do."""
    x, deltas = inputs
    norm, routes = options.pop("norm", None), options.get("routes")
    exact = rms_norm(x, *norm.operands()) if norm else x
    gains = 1 if linear.input_scales is None else for_each_row(linear.input_scales, x, routes and routes.experts)
    peaks = (exact * gains).abs().unflatten(1, (-1, GROUP)).amax(-1).clamp(min=1e-30)
    step = peaks.repeat_interleave(GROUP, 1) / 127 / gains
    is_exact = (routes.sources if routes else torch.arange(len(x))) < first
    return (exact.where(is_exact[:, None], (exact / step).round() * step), deltas), options


def _round_to_f16(first: int, qkv: Tensor) -> Tensor:
    """Give the rows from `first` on f16's precision but not its range, so one answer serves either precision."""
    fraction, exponent = torch.frexp(qkv[first:])
    return torch.cat([qkv[:first], torch.ldexp(fraction.half().float(), exponent)])
