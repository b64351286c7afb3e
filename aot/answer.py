"""Computes a build's known answer, by running the ops' torch references on the packed weights."""

import mmap
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aot import archive
from aot.model import Linear, Model, Own, is_rule
from aot.ops.linear import rms_norm
from runtime.answer import KnownAnswer, root_mean_square
from runtime.batch import Batch, Run
from runtime.errors import IngotError
from runtime.layout import GROUP
from runtime.manifest import PAGE

_TOKENS = 9  # A whole tile as a prompt, then one to decode. Three readings of them fit in one page of the cache.
_COLUMNS = 64
_MARGIN = 5
_FLOOR = 0.01  # Of the logits' size.


def compute_answer(model: Model, weights: Path) -> KnownAnswer:
    """Right kernels differ from the reference by rounding, and how far that carries depends on the model.

    So one batch reads the tokens three times: exactly, with an f16 cache, and with int8 activations as well.
    A tolerance is a multiple of such a reading's distance from the exact one.
    """
    config, random = model.config, np.random.default_rng(0)
    tokens = random.integers(config.vocab_size, size=_TOKENS).tolist()
    runs = [Run(tokens, range(start, start + _TOKENS), _TOKENS) for start in (0, _TOKENS, 2 * _TOKENS)]
    batch = Batch.causal(runs, config.sliding_window)
    caches = [torch.zeros(2 * model.heads.keys * PAGE, model.heads.dim) for _ in model.layers]
    indices = map(torch.from_numpy, (batch.table, batch.read_slots, batch.wanted, batch.wanted))
    logits = _loaded(model, weights)(*indices, caches, tally=[torch.from_numpy(batch.tally)] * model.is_sparse)[0]
    readings = logits[:, : config.vocab_size].unflatten(0, (3, _TOKENS)).numpy()
    if not np.isfinite(readings).all():
        raise IngotError("The model's output is not finite, even in f32. Download the checkpoint again.")
    columns = np.union1d(random.integers(config.vocab_size, size=_COLUMNS), readings[0].argmax(1))
    exact, *rounded = readings[..., columns]
    tolerances = (
        _MARGIN * max(map(root_mean_square, each - exact)) + _FLOOR * root_mean_square(exact) for each in rounded
    )
    return KnownAnswer(tokens, columns.tolist(), exact.tolist(), *tolerances)


def _loaded(model: Model, weights: Path) -> Model:
    """A copy of the model whose tensors are the file's own bytes. Its tokens are dense, so no rule matters."""
    model, file = deepcopy(model), archive.Mapped(weights)
    rules = {name: torch.zeros(each.shape) for name, each in model.named_buffers() if is_rule(name)}
    model.load_state_dict(rules | file.read(dict(model.named_buffers())), assign=True)
    for linear in model.linears:
        linear.register_forward_pre_hook(_round_to_int8, with_kwargs=True)
        linear.register_forward_hook(lambda *_: file.memory.madvise(mmap.MADV_DONTNEED))  # One matrix stays mapped.
    for layer in model.layers:
        layer.get_submodule("qkv_proj").register_forward_hook(_round_to_f16)
    return model


def _round_to_int8(_: Linear, inputs: tuple[Tensor, Own], options: dict[str, Any]) -> tuple[tuple[Tensor, Own], Any]:
    """The third reading's inputs, after the norm, as the CPU kernels do."""
    (x, own), norm = inputs, options.pop("norm", None)
    exact, coarse = (rms_norm(x, *norm.operands()) if norm else x).unflatten(1, (-1, GROUP)).split(2 * _TOKENS)
    step = coarse.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (torch.cat([exact, (coarse / step).round() * step]).flatten(1), own), options


def _round_to_f16(_: Linear, __: Any, qkv: Tensor) -> Tensor:
    """The later two readings. They get f16's precision but not its range, so one answer serves either precision."""
    exact, coarse = qkv.split([_TOKENS, 2 * _TOKENS])
    fraction, exponent = torch.frexp(coarse)
    return torch.cat([exact, torch.ldexp(fraction.half().float(), exponent)])
