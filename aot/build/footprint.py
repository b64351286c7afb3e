"""Measures what each part of a model will take in memory, without building it."""

import json
from collections import Counter
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from aot.build.request import ExportRequest, layers_of
from runtime.format.manifest import CacheShape
from runtime.format.spec import ModelSpec
from runtime.placement.footprint import Footprint, LayerBytes
from runtime.system.receipts import cached_check

if TYPE_CHECKING:  # A footprint that is remembered must not pay for these imports.
    from aot.checkpoint.source import CheckpointSource
    from aot.model.decoder import Decoder

_ROUGH_LAYERS, _ROUGH_TOKEN_BYTES, _ROUGH_CONTEXT = 32, 4096, 32768  # Those of most models of 7B to 8B.


def footprint_json(request: ExportRequest, if_quantized: ExportRequest | None, is_exact: bool, is_fresh: bool) -> str:
    """Return a `Footprint`. Unless it `is_exact`, no weights are downloaded."""
    measure = partial(_measure, request, if_quantized, is_exact)
    return (
        cached_check(measure, "footprint", request.stem, bool(if_quantized)) if is_exact and not is_fresh else measure()
    )


def _measure(request: ExportRequest, if_quantized: ExportRequest | None, is_exact: bool) -> str:
    from aot.architectures.registry import read_spec
    from aot.checkpoint.source import CheckpointSource, size_to_download

    if not is_exact and (size := size_to_download(request.row.hf_model_name)):
        layers = [LayerBytes(size // _ROUGH_LAYERS, token=_ROUGH_TOKEN_BYTES)] * _ROUGH_LAYERS
        return json.dumps(asdict(Footprint(layers, 0, 0, _ROUGH_CONTEXT, _ROUGH_LAYERS - 1, is_rough=True)))
    source = CheckpointSource.open(request.row.hf_model_name)
    spec = read_spec(source.folder, source.name)
    from aot.build.planning import expected_plan, new_model

    can_read = is_exact or not source.revision or source.gguf
    request = if_quantized if if_quantized and source.quantized_as and can_read else request
    model = new_model(request, spec, expected_plan(request, source if can_read else None, spec))
    if request.kv_cache:
        model.use_int8_cache()
    embedding = 0 if spec.tie_word_embeddings else sum(each.nbytes for each in model.embed_tokens.buffers())
    layers = _layers(model)
    head = sum(model.sizes.values()) - embedding - sum(each.weights + each.experts for each in layers)
    sizes = embedding, head, request.row.max_tokens or spec.max_position_embeddings, layers_of(spec).last_start
    return json.dumps(asdict(Footprint(layers, *sizes, _draft(request, source, spec))))


def _layers(model: "Decoder") -> list[LayerBytes]:
    spec, experts, found = model.spec, Counter[int](), []
    for name, each in model.linears.items():
        if each.experts:
            experts[int(name.split(".")[1])] += sum(buffer.nbytes for buffer in each.buffers())
    for at, layer in enumerate(model.layers):
        cached, net = spec.cached_layers.get(at), spec.delta_nets.get(at)
        token = CacheShape(cached.num_kv_heads, cached.head_dim, False).token_bytes(model.cache_type) if cached else 0
        weights = sum(each.nbytes for each in layer.buffers()) - experts[at]
        found.append(
            LayerBytes(
                weights, experts[at], token, cached.sliding_window if cached else None, 4 * net.state_size if net else 0
            )
        )
    return found


def _draft(request: ExportRequest, source: "CheckpointSource", spec: ModelSpec) -> LayerBytes | None:
    """A default draft is built only if the CPU is in use, and lies there."""
    if not request.draft or request.may_drop_draft:
        return None
    from aot.build.drafts import draft_model
    from aot.methods.draft.kinds import open_draft

    model = draft_model(request, open_draft(request.draft, source, spec, not request.random_weights))[2]
    return LayerBytes(sum(model.sizes.values()), token=sum(each.token for each in _layers(model)))
