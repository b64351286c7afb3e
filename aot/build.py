"""Makes a build. Weights, MLIR and vmfb are cached apart, each under a key of only what shapes it."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch

from aot import store
from aot.backends import compile_module
from aot.checkpoint import Checkpoint
from aot.config import ModelConfig
from aot.model import Model
from aot.progress import stopwatch
from aot.request import Request
from aot.source import Source
from aot.tokenizer import read_text_settings, read_tokenizer
from aot.trace import trace
from aot.weights import write_weights
from runtime.manifest import MODULE_FILE, TOKENIZER_FILE, WEIGHTS_FILE, Manifest, Shape, weight_format

_WEIGHTS_CODE = [f"aot/{name}.py" for name in ("checkpoint", "formats", "model", "quantize", "weights")]
_MODULE_CODE = [
    "aot/formats.py",
    "aot/model.py",
    "aot/trace.py",
    "aot/ops/*.py",
    "aot/kernels/*.py",
    "runtime/manifest.py",
]


def build(request: Request, source: Source, config: ModelConfig, folder: Path, afresh: bool) -> None:
    """`afresh` replaces a damaged build. It shares its files with the cache, so nothing cached is trusted."""
    target = request.target
    tokenizer = read_tokenizer(source.folder)
    text = read_text_settings(source.folder, tokenizer, request.row)
    with torch.device("meta"):
        model = Model(config, request.quantization, request.precision, target.lowering)
    files = {WEIGHTS_FILE: _weights(request, source, model, afresh), MODULE_FILE: _module(request, model, afresh)}
    with store.publish(folder) as draft:
        draft.mkdir()
        for name, path in files.items():
            store.link(path, draft / name)
        if tokenizer:
            tokenizer.save(str(draft / TOKENIZER_FILE), pretty=False)
        Manifest(
            model=request.model,
            revision=source.revision,
            random_weights=request.random_weights,
            quantization=request.quantization,
            precision=request.precision,
            backend=request.backend,
            target=target.name,
            machine=target.machine,
            cpu_features=list(target.features),
            toolchain=store.toolchain(),
            max_tokens=request.row.max_tokens or config.max_position_embeddings,
            shape=Shape(
                layers=config.num_hidden_layers,
                kv_heads=config.num_key_value_heads,
                head_dim=config.head_dim,
                vocab_size=config.vocab_size,
                sliding_window=config.sliding_window,
            ),
            text=text,
            file_sizes={path.name: path.stat().st_size for path in sorted(draft.iterdir())},
        ).save(draft)
        if afresh:
            shutil.rmtree(folder)


def _weights(request: Request, source: Source, model: Model, afresh: bool) -> Path:
    origin = None if request.random_weights else [source.name, source.revision or store.folder_state(source.folder)]
    form = weight_format(request.quantization, request.precision)
    key = store.key(origin, model.config, form, store.code_version(*_WEIGHTS_CODE))
    path = request.artifacts / "weights" / f"{key}.irpa"
    if afresh or not path.exists():
        with store.publish(path) as draft:
            write_weights(model, None if request.random_weights else Checkpoint(source.weight_files()), draft)
    return path


def _module(request: Request, model: Model, afresh: bool) -> Path:
    # These three reach the step as data, so they do not shape the module.
    shape = replace(model.config, rope_frequencies=(), sliding_window=None, max_position_embeddings=0)
    options = [request.quantization, request.precision, model.lowering]
    key = store.key(shape, options, store.toolchain(), store.code_version(*_MODULE_CODE))
    flags = request.target.flags + request.row.compile_flags
    mlir = request.artifacts / "mlir" / f"{key}.mlir"
    vmfb = request.artifacts / "vmfb" / f"{store.key(key, flags)}.vmfb"
    if afresh or not vmfb.exists():
        if afresh or not mlir.exists():
            with store.publish(mlir) as draft, stopwatch("Tracing"):
                trace(model, draft)
        with store.publish(vmfb) as draft, stopwatch(f"Compiling for {request.target.name}"):
            compile_module(mlir, draft, flags)
    return vmfb
