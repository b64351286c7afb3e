"""The cache entries that a model and its draft each have: weights, MLIR and a vmfb, keyed by only what shapes them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from aot.build.request import ExportRequest
from aot.cache import keys, store
from aot.checkpoint.source import CheckpointSource
from aot.compiler.driver import compile_module, temp_folder
from aot.compiler.rewrites import FAST_STEP_FLAGS
from aot.progress import stopwatch
from runtime.format.manifest import CacheShape, Shape, weight_format
from runtime.format.spec import ModelSpec
from runtime.system import disk
from runtime.system.errors import OTHER_TEMP, IngotError

_MLIR_FILE = "model.mlir"
_MODEL_CODE = ["aot/model", "aot/ops", "aot/quant", "aot/methods/draft", "runtime/format"]
_WEIGHTS_CODE = [*_MODEL_CODE, "aot/architectures", "aot/checkpoint", "aot/methods/awq", "aot/methods/gptq"]
_MODULE_CODE = [*_MODEL_CODE, "aot/kernels"]


def compiled(
    request: ExportRequest, spec: ModelSpec, variant: object, name: str, write_mlir: Callable[[Path], None]
) -> tuple[Path, Path]:
    """Trace and compile a module unless that is cached. Return the cache entries of its MLIR and its vmfb."""

    def make_mlir(entry: Path) -> None:
        with stopwatch("Tracing"):
            write_mlir(entry / _MLIR_FILE)

    def make_vmfb(entry: Path) -> None:
        source = store.get_or_make_part(mlir, make_mlir) / _MLIR_FILE
        with stopwatch(f"Compiling for {request.target.backend} {request.target.name}"):
            try:
                compile_module(source, entry / name, flags)
            except IngotError:  # If the temporary folder is full, the linker tells only of a bad object file.
                with disk.writing(temp_folder(), OTHER_TEMP):
                    disk.check_room(temp_folder())
                raise

    options = [request.quantization, request.precision, request.target.lowering, variant]
    key = keys.key(_without_data(spec), options, keys.toolchain(), keys.code_version(*_MODULE_CODE))
    mlir = request.artifacts / "mlir" / key
    # Verifying the compiler's own work after each pass doubles its time. The tests of the kernels do it instead.
    flags = ["--verify=false", *request.target.flags, *FAST_STEP_FLAGS * request.target.is_fast_gpu]
    flags += request.row.compile_flags
    key = keys.key(mlir.name, flags, keys.code_version("aot/compiler"))
    return mlir, store.get_or_make_part(request.artifacts / "vmfb" / key, make_vmfb)


def _without_data(spec: ModelSpec) -> ModelSpec:
    """Blank what reaches the step as data and so does not shape the module. Of RoPE, only the table's index is left."""
    layers = list(spec.layers)
    for at, attention in spec.attentions.items():
        table = (float(spec.rope_tables.index(attention.rotary)),)
        tables = {name: table * len(getattr(attention, name)) for name in ("inv_freq", "long_inv_freq")}
        window = 1 if attention.sliding_window and spec.has_mixed_windows else None
        layers[at] = replace(layers[at], attention=replace(attention, sliding_window=window, **tables))  # type: ignore[arg-type]
    return replace(spec, layers=tuple(layers), max_position_embeddings=0, logit_scale=1)


def shape_of(spec: ModelSpec, window: int | None) -> Shape:
    first = spec.first_attention
    shape = Shape(len(spec.layers), first.num_kv_heads, first.head_dim, spec.vocab_size, window, spec.hidden_size)
    caches = [
        CacheShape(each.num_kv_heads, each.head_dim, bool(each.sliding_window)) for each in spec.cached_layers.values()
    ]
    by_layer = [] if caches == caches[:1] * shape.layers else caches
    shape = replace(shape, by_layer=by_layer, recurrent_sizes=[each.state_size for each in spec.delta_nets.values()])
    return replace(shape, long_after=spec.long_after, has_sink_logits=first.has_sink_logits)


def weights_entry(request: ExportRequest, sources: list[CheckpointSource], layout: object) -> Path:
    identities = None if request.random_weights else [each.identity for each in sources]
    fmt = weight_format(request.quantization, request.precision)
    return request.artifacts / "weights" / keys.key(identities, fmt, layout, keys.code_version(*_WEIGHTS_CODE))
