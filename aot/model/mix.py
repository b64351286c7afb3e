"""The default mix of formats: int4, with the most sensitive matrices widened up to the size of llama.cpp's Q4_K_M.

It follows from the model's shape alone, so fine-tunes of one model share a module. A model with many experts is also
held to the bytes that Q4_K_M reads for a token, which set its speed.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch

from aot.model.decoder import Model, Plan
from aot.model.linears import Storage, Table
from aot.quant.formats import FORMATS, INT4, INT8, Format
from runtime.format.layout import BLOCK_ROWS, GROUP, PER_LAYER_TABLE, ROUTER
from runtime.format.spec import ModelSpec

_TABLES = ("embed_tokens", "lm_head")
_LAYER_TABLES = FORMATS["int6"]  # As wide as Q4_K_M's. A step reads only a row of each.
_ERRORS = {INT4: 1, FORMATS["int5"]: 0.28, FORMATS["int6"]: 0.07, INT8: 0.005}  # Squared, of normal weights.

# The KL that a matrix adds in int4 with input scales. Only the proportions matter. They are alike in SmolLM2's three
# sizes, where gradients measured them, although K and V there have from a third of Q's rows to as many.
_ATTENTION = {"q_proj": 0.6, "k_proj": 0.75, "v_proj": 0.85, "o_proj": 0.9}
# A DeltaNet's are not measured. Its rates and decays have so few rows that they come out in eight bits.
_ATTENTION |= {"in_proj_qkv": 1.6, "in_proj_z": 0.6, "in_proj_b": 0.3, "in_proj_a": 0.3, "out_proj": 0.9}
_MLP = {"gate_up_proj": 5, "down_proj": 3.6}
_SHARED_MLP = 0.5  # Of those, for a block that runs beside experts. This and the next are not measured.
_PER_LAYER_INPUT = 0.3  # For each of the matrices that make Gemma 4's.
_MLP_BY_LAYER = {0: 2, 1: 1.4, -2: 1.5, -1: 3.5}  # Factors. Between these, the ends count for twice the middle.
_HEAD, _EMBEDDING = 3, 0.5  # For each layer that the model has.

_FEW_EXPERTS = 8
_SUPER_BLOCK = 256
_FALLBACK_SHARE = 0.895  # Where a width forbids K types, Q4_K_M has older and larger ones. We can do with less.


def usual_sensitivities(spec: ModelSpec) -> dict[str, float]:
    """Return how much each matrix's error usually matters, and that of each of Q, K and V."""
    count = len(spec.layers)
    found = {"lm_head": _HEAD * count, "embed_tokens": (_EMBEDDING + _HEAD * spec.tie_word_embeddings) * count}
    found |= dict.fromkeys(spec.layer_tables, _EMBEDDING)
    by_layer = {layer % count: factor for layer, factor in _MLP_BY_LAYER.items()}
    for module, stages in spec.linears.items():
        _, layer, kind = module.split(".")
        factor = by_layer.get(int(layer), 0.6 + 2.8 * (int(layer) / count - 0.5) ** 2)
        for stage in stages:
            if _mlp_kind(kind):
                found[stage.name] = _MLP[_mlp_kind(kind)] * factor / len(stages) * (1 if kind in _MLP else _SHARED_MLP)
            elif kind.startswith("per_layer"):
                found[stage.name] = _PER_LAYER_INPUT
            elif kind != ROUTER:
                parts = {name: _ATTENTION[name.rpartition(".")[2]] for name in stage.projections}
                found |= parts | {stage.name: sum(parts.values())}
    return found


def _mlp_kind(kind: str) -> str:
    return own if (own := kind.removeprefix("shared_")) in _MLP else ""


class _Unit(NamedTuple):
    """Matrices or projections that get one format."""

    places: list[tuple[str, int]]  # Each is a matrix's name, and which of its formats this is.
    weights: int  # With padding.
    sensitivity: float
    read: float  # Of those weights, how many a token's step reads.


def default_mix(spec: ModelSpec) -> Plan:
    """Widen one step at a time, wherever a bit buys most, for as long as there is room."""
    tables = dict.fromkeys(_TABLES, Storage(INT4.name))
    tables |= dict.fromkeys(spec.layer_tables, Storage(_LAYER_TABLES.name))
    model = _model(spec, with_input_scales(_model(spec, tables), tables))
    size, share = sum(model.sizes.values()), _read_share(spec)
    experts = sum(each.nbytes for linear in model.linears.values() if linear.experts for each in linear.buffers())
    spare = _q4_k_m_bits(spec, 1) - 8 * size
    spare_read = _q4_k_m_bits(spec, share) - 8 * (size - experts * (1 - share))
    units = list(_units(model))
    steps = sorted(
        ((at, *pair) for at in range(len(units)) for pair in pairwise(_ERRORS)),
        key=lambda step: -_gain_per_bit(units[step[0]], *step[1:]),
    )
    chosen = [INT4] * len(units)
    for at, narrow, wide in steps:
        cost, read_cost = (each * (wide.bits - narrow.bits) for each in (units[at].weights, units[at].read))
        if chosen[at] == narrow and cost <= spare and read_cost <= spare_read:
            chosen[at], spare, spare_read = wide, spare - cost, spare_read - read_cost

    formats = dict[str, dict[int, Format]]()
    for unit, fmt in zip(units, chosen, strict=True):
        for name, index in unit.places:
            formats.setdefault(name, {})[index] = fmt
    plan = {name: Storage.of([each[index] for index in sorted(each)]) for name, each in formats.items()}
    plan |= {name: tables[name] for name in spec.layer_tables}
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
    """Leave the embeddings and the LM head in their usual format, which is that of a tenant's own."""
    return {name: each for name, each in plan.items() if not name.endswith((*_TABLES, PER_LAYER_TABLE))}


def _model(spec: ModelSpec, plan: Plan) -> Model:
    with torch.device("meta"):
        return Model(spec, INT4.name, "f16", "", plan=plan)


def _read_share(spec: ModelSpec) -> float:
    """Return the share of the experts that a token reads. Mixtral's few count whole, as they dwarf the rest."""
    return spec.moe.top_k / spec.moe.num_experts if spec.moe and spec.moe.num_experts > _FEW_EXPERTS else 1


def _gain_per_bit(unit: _Unit, narrow: Format, wide: Format) -> float:
    return unit.sensitivity * (_ERRORS[narrow] - _ERRORS[wide]) / (unit.read * (wide.bits - narrow.bits))


def _units(model: Model) -> Iterator[_Unit]:
    """Attention is alike in every layer, since each variety is a kernel to compile. A layer's experts are alike too."""
    sensitivities, members = usual_sensitivities(model.spec), dict[object, list[tuple[str, int, int, float]]]()
    for module, linear in model.linears.items():
        kind = module.rpartition(".")[2]
        for name, each in linear.matrices(module).items() if kind not in (ROUTER, PER_LAYER_TABLE) else ():
            width = each.blocks[1] * GROUP
            if each.can_split:
                for index, (projection, rows) in enumerate(model.spec.matrices[name].projections.items()):
                    members.setdefault((kind, index), []).append((name, index, rows * width, sensitivities[projection]))
            else:
                member = (name, 0, each.blocks[0] * BLOCK_ROWS * width, sensitivities[name])
                members.setdefault(module if _mlp_kind(kind) else kind, []).append(member)
    for alike in members.values():
        weights, is_expert = sum(each[2] for each in alike), alike[0][0].rpartition(".")[2].isdecimal()
        read = weights * (_read_share(model.spec) if is_expert else 1)
        yield _Unit([each[:2] for each in alike], weights, sum(each[3] for each in alike), read)


def q4_k_m_widens(layer: int, count: int) -> bool:
    """Return whether Q4_K_M gives Q6_K to the V and down of one of so many layers."""
    return layer < count // 8 or layer >= 7 * count // 8 or (layer - count // 8) % 3 == 2


def _q4_k_m_bits(spec: ModelSpec, expert_share: float) -> float:
    """Return the size of the matrices in Q4_K_M: Q6_K for the head and for some layers' V and down, and else Q4_K.

    Only a share of the experts counts.
    """

    def bits(rows: int, inputs: int, is_wide: bool) -> float:
        if inputs % _SUPER_BLOCK:
            return rows * inputs * (8.5 if is_wide else 5.5) * _FALLBACK_SHARE
        return rows * inputs * (6.5625 if is_wide else 4.5)

    count, table = len(spec.layers), (spec.vocab_size, spec.hidden_size)
    total = bits(*table, True) + (0 if spec.tie_word_embeddings else bits(*table, False))
    total += sum(spec.vocab_size * width * _LAYER_TABLES.bits_per_weight for width in spec.layer_tables.values())
    for name, stage in spec.matrices.items():
        has_more = q4_k_m_widens(int(name.split(".")[1]), count)
        for projection, rows in stage.projections.items():
            is_wide = has_more and (
                projection.endswith(("v_proj", "in_proj_qkv")) or stage.module.endswith("down_proj")
            )
            size = 32 * rows * stage.in_features if name.endswith(ROUTER) else bits(rows, stage.in_features, is_wide)
            total += size * (1 if stage.expert is None else expert_share)
    return total
