"""The default mix of formats: int4, with the most sensitive matrices widened up to the size of llama.cpp's Q4_K_M.

It follows from the model's shape alone, so fine-tunes of one model share a module.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch

from aot.model.decoder import Model, Plan
from aot.model.linears import Storage, Table
from aot.quant.formats import FORMATS, INT4, INT8, Format
from runtime.format.layout import BLOCK_ROWS, GROUP, ROUTER
from runtime.format.spec import ModelSpec

_TABLES = ("embed_tokens", "lm_head")
_ERRORS = {INT4: 1, FORMATS["int5"]: 0.28, FORMATS["int6"]: 0.07, INT8: 0.005}  # Squared, of normal weights.

# The KL that a matrix adds in int4 with input scales. Only the proportions matter. They are alike in SmolLM2's three
# sizes, where gradients measured them, although K and V there have from a third of Q's rows to as many.
_ATTENTION = {"q_proj": 0.6, "k_proj": 0.75, "v_proj": 0.85, "o_proj": 0.9}
_MLP = {"gate_up_proj": 5, "down_proj": 3.6}
_MLP_BY_LAYER = {0: 2, 1: 1.4, -2: 1.5, -1: 3.5}  # Factors. Between these, the ends count for twice the middle.
_HEAD, _EMBEDDING = 3, 0.5  # For each layer that the model has.

_SUPER_BLOCK = 256
_FALLBACK_SHARE = 0.895  # Where a width forbids K types, Q4_K_M has older and larger ones. We can do with less.


def usual_sensitivities(spec: ModelSpec) -> dict[str, float]:
    """Return how much each matrix's error usually matters, and that of each of Q, K and V."""
    count = len(spec.layers)
    found = {"lm_head": _HEAD * count, "embed_tokens": (_EMBEDDING + _HEAD * spec.tie_word_embeddings) * count}
    by_layer = {layer % count: factor for layer, factor in _MLP_BY_LAYER.items()}
    for module, stages in spec.linears.items():
        _, layer, kind = module.split(".")
        factor = by_layer.get(int(layer), 0.6 + 2.8 * (int(layer) / count - 0.5) ** 2)
        for stage in stages:
            if kind in _MLP:
                found[stage.name] = _MLP[kind] * factor / len(stages)
            elif kind != ROUTER:
                parts = {name: _ATTENTION[name.rpartition(".")[2]] for name in stage.projections}
                found |= parts | {stage.name: sum(parts.values())}
    return found


class _Unit(NamedTuple):
    """Matrices or projections that get one format."""

    places: list[tuple[str, int]]  # Each is a matrix's name, and which of its formats this is.
    weights: int  # With padding.
    sensitivity: float


def default_mix(spec: ModelSpec) -> Plan:
    """Widen one step at a time, wherever a bit buys most, for as long as there is room."""
    tables = dict.fromkeys(_TABLES, Storage(INT4.name))
    model = _model(spec, with_input_scales(_model(spec, tables), tables))
    spare = _q4_k_m_bits(spec) - 8 * sum(model.sizes.values())
    units = list(_units(model))
    steps = sorted(
        ((at, *pair) for at in range(len(units)) for pair in pairwise(_ERRORS)),
        key=lambda step: -_gain_per_bit(units[step[0]], *step[1:]),
    )
    chosen = [INT4] * len(units)
    for at, narrow, wide in steps:
        cost = units[at].weights * (wide.bits - narrow.bits)
        if chosen[at] == narrow and cost <= spare:
            chosen[at], spare = wide, spare - cost

    formats = dict[str, dict[int, Format]]()
    for unit, fmt in zip(units, chosen, strict=True):
        for name, index in unit.places:
            formats.setdefault(name, {})[index] = fmt
    plan = {name: Storage.of([each[index] for index in sorted(each)]) for name, each in formats.items()}
    return {"lm_head": plan["embed_tokens"]} | plan  # A checkpoint that is said to be tied may still have a head.


def with_input_scales(model: Model, plan: Plan) -> Plan:
    """Return the model's plan, with input scales for the layers, and for an LM head of fewer than eight bits."""
    head = model.lm_head or model.embed_tokens
    scaled = {
        name: each.storage._replace(is_scaled=True)
        for name, each in model.matrices.items()
        if each.fmt.quantized and (not isinstance(each, Table) or (each is head and each.fmt != INT8))
    }
    return {**plan, **scaled}


def without_tables(plan: Plan) -> Plan:
    """Leave the embedding and the LM head in their usual format, which is that of a tenant's own."""
    return {name: each for name, each in plan.items() if name not in _TABLES}


def _model(spec: ModelSpec, plan: Plan) -> Model:
    with torch.device("meta"):
        return Model(spec, INT4.name, "f16", "", plan=plan)


def _gain_per_bit(unit: _Unit, narrow: Format, wide: Format) -> float:
    return unit.sensitivity * (_ERRORS[narrow] - _ERRORS[wide]) / (unit.weights * (wide.bits - narrow.bits))


def _units(model: Model) -> Iterator[_Unit]:
    """Attention is alike in every layer, since each variety is a kernel to compile. A layer's experts are alike too."""
    sensitivities, members = usual_sensitivities(model.spec), dict[object, list[tuple[str, int, int, float]]]()
    for module, linear in model.linears.items():
        kind = module.rpartition(".")[2]
        for name, each in linear.matrices(module).items() if kind != ROUTER else ():
            width = each.blocks[1] * GROUP
            if each.can_split:
                for index, (projection, rows) in enumerate(model.spec.matrices[name].projections.items()):
                    members.setdefault((kind, index), []).append((name, index, rows * width, sensitivities[projection]))
            else:
                member = (name, 0, each.blocks[0] * BLOCK_ROWS * width, sensitivities[name])
                members.setdefault(module if kind in _MLP else kind, []).append(member)
    for alike in members.values():
        yield _Unit([each[:2] for each in alike], sum(each[2] for each in alike), sum(each[3] for each in alike))


def _q4_k_m_bits(spec: ModelSpec) -> float:
    """Return the size of the matrices in Q4_K_M: Q6_K for the head and for some layers' V and down, and else Q4_K."""

    def bits(rows: int, inputs: int, is_wide: bool) -> float:
        if inputs % _SUPER_BLOCK:
            return rows * inputs * (8.5 if is_wide else 5.5) * _FALLBACK_SHARE
        return rows * inputs * (6.5625 if is_wide else 4.5)

    count, table = len(spec.layers), (spec.vocab_size, spec.hidden_size)
    total = bits(*table, True) + (0 if spec.tie_word_embeddings else bits(*table, False))
    for name, stage in spec.matrices.items():
        layer = int(name.split(".")[1])
        has_more = layer < count // 8 or layer >= 7 * count // 8 or (layer - count // 8) % 3 == 2
        for projection, rows in stage.projections.items():
            is_wide = has_more and (projection.endswith("v_proj") or stage.module.endswith("down_proj"))
            total += 32 * rows * stage.in_features if name.endswith(ROUTER) else bits(rows, stage.in_features, is_wide)
    return total
