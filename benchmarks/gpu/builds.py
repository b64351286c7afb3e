"""Compiles the GPU report's builds. This is the only part of the report that needs the compiler and torch."""

import io
import json
import math
import shutil
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save

from aot import export
from aot.architectures.registry import read_spec
from aot.build.parts import shape_of
from aot.build.pipeline import module
from aot.build.planning import new_model, usual_plan
from aot.build.request import BUILTIN, ExportRequest
from aot.cache import store
from aot.catalog import find_row
from aot.checkpoint.source import CheckpointSource
from aot.methods.sparse.parameters import write_rules
from aot.methods.sparse.thresholds import ThresholdsFile, pruned_inputs
from aot.model.decoder import Model, Plan, rope_parameter
from aot.model.known_answer import compute_answer
from aot.model.linears import Linear, RMSNorm, Storage
from aot.model.weights import write_weights
from aot.quant.formats import FORMATS
from aot.targets import choose_target
from benchmarks.gpu.cases import CHECKS, FORMAT_CHECKS, RECIPE_FILE, THREADS_BUILD, TIMED, build_folder, shape_and_check
from benchmarks.gpu.weights import Recipe
from benchmarks.shapes import SHAPES, scratch_folder
from runtime.format import manifest
from runtime.format.known_answer import KnownAnswer
from runtime.format.layout import GROUP, HEAD
from runtime.format.manifest import Manifest
from runtime.format.spec import ModelSpec
from runtime.system import cpu, hardware
from runtime.system.digests import digest_files

_WORKER_BYTES = 3 * 2**30
_THRESHOLDS = {"gate_proj": 0.52, "up_proj": 0.52, "down_proj": 0.12}  # Each prunes about 40% of a random model's.
_ATTENTION_GAIN = 1.5  # On queries and keys. Even attention would average the values away, and hide its own faults.


def make_all(root: Path, targets: Sequence[str], shapes: Sequence[str]) -> None:
    """Put every build under `root`, the checks first. CPU targets after the first are only for timing threads."""
    reference, *other_cpus = (each for each in targets if each.startswith("cpu:"))
    names = [*CHECKS, *(name for shape in shapes for name in TIMED[shape])]
    jobs = [(target, name) for name in names for target in targets if target not in other_cpus]
    jobs = list(dict.fromkeys([*jobs, *((target, THREADS_BUILD) for target in (reference, *other_cpus))]))
    for name in names:  # Workers that wrote these at once would each see the files change, and export again.
        _sources(CHECKS[name].like or name if name in CHECKS else name)
    workers = max(1, min(cpu.cores(), hardware.host_memory() // _WORKER_BYTES))
    with ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        list(pool.map(make, [root] * len(jobs), [reference] * len(jobs), *zip(*jobs, strict=True)))


def make(root: Path, cpu_target: str, target: str, name: str) -> None:
    """Put one build under `root`. It appears whole or not at all."""
    folder = build_folder(root, target, name)
    draft = folder.with_name(f"{name}.partial")
    draft.mkdir(parents=True)
    if name in FORMAT_CHECKS:
        _with_formats(target, name, draft)
    elif name in CHECKS:
        for each in _exported(target, name, cpu_target).iterdir():
            store.link(each, draft)
    else:
        _without_weights(target, name, draft)
    draft.rename(folder)


def _exported(target: str, check: str, cpu_target: str = "") -> Path:
    backend, _, name = target.partition(":")
    model, files = _sources(CHECKS[check].like or check)
    options = {"model": model, "backend": backend, "target": name, **files}
    if CHECKS[check].like and backend != "cpu":
        options["target"] = f"{name},{cpu_target.partition(':')[2]}"
        options |= {"backend": f"{backend},cpu", "layers": "1,1"} if check == "split" else {"experts": "cpu"}
    options |= {"calibration": "builtin"} if CHECKS[check].quantization == "auto" else {}
    options |= {"quantization": CHECKS[check].quantization, "precision": CHECKS[check].precision}
    options |= {"kv-cache": CHECKS[check].kv_cache}
    options |= {"tenants": 2} if check == "tenants" else {}
    with redirect_stdout(io.StringIO()) as output:
        export.main([f"--{option}={value}" for option, value in options.items()])
    return Path(output.getvalue().splitlines()[-1])


def _with_formats(target: str, name: str, folder: Path) -> None:
    """Make a build in which each Linear has another format. No option of the export asks for that."""
    request, spec = _request(target, name, CHECKS[name].quantization)
    formats = [each.name for each in FORMATS.values() if each.quantized][
        FORMAT_CHECKS.index(name) :: len(FORMAT_CHECKS)
    ]
    matrices = [*spec.matrices, "lm_head", "embed_tokens"]
    assert len(formats) <= len(matrices), "Add a check to FORMAT_CHECKS."
    plan = {matrix: Storage(fmt) for matrix, fmt in zip(matrices, cycle(formats))}
    model, weights = new_model(request, spec, plan), folder / request.weights_file
    write_weights(model, CheckpointSource.open(request.row.hf_model_name).checkpoint(), weights)
    compute_answer(model, weights)[0].save(folder)
    _finish(request, model, plan, _exported(target, "int4"), folder)


def _without_weights(target: str, name: str, folder: Path) -> None:
    """Make a build that has a recipe in place of its weights."""
    check = shape_and_check(name)[1]
    (request, spec), like = _request(target, name, CHECKS[check].quantization), _exported(target, check)
    plan = usual_plan(request, spec)
    model = new_model(request, spec, plan)
    # With no weights there is no known answer, so this one takes any finite logits. The report compares the CPU's.
    replace(KnownAnswer.load(like), tolerance=math.inf, int8_tolerance=math.inf).save(folder)
    if request.thresholds:  # Their modes are 0, so no weights are read.
        write_rules(model, request.rules(spec), (), folder / request.weights_file, folder / manifest.RULES_FILE)
    _finish(request, model, plan, like, folder)
    (folder / RECIPE_FILE).write_text(json.dumps(_recipes(model)))


def _request(target: str, name: str, quantization: str) -> tuple[ExportRequest, ModelSpec]:
    backend, _, target_name = target.partition(":")
    model, files = _sources(name)
    thresholds = ThresholdsFile.read(files["thresholds"]) if files else None
    settings = find_row(str(model)), choose_target(backend, target_name)[0], quantization, "f16"
    request = ExportRequest(*settings, True, store.artifacts_folder(None), thresholds=thresholds)
    default = replace(request, quantization="int4", calibration=BUILTIN, is_mix=True)
    return default if quantization == "auto" else request, read_spec(model, name)


def _finish(request: ExportRequest, model: Model, plan: Plan, like: Path, folder: Path) -> None:
    """Add the module, and a manifest that is that of the exported build `like` but for the model."""
    spec, usual = model.spec, Manifest.load(like)
    shutil.copy(module(request, spec, plan)[1] / manifest.MODULE_FILE, folder)
    replace(
        usual,
        model=request.row.model,
        random_weights=True,
        parts=[],
        shape=shape_of(spec, None),
        files=digest_files(folder),
        parameters=model.sizes,
        thresholds=pruned_inputs(request.thresholds.rules, spec) if request.thresholds else None,
        bits_per_weight=round(model.bits_per_weight, 4),
        formats={name: each.fmt for name, each in plan.items()},
    ).save(folder)


def _recipes(model: Model) -> dict[str, Recipe]:
    """Describe random weights under which each Linear's outputs are about as large as its inputs."""
    values: dict[str, tuple[str, list[float] | None]] = {}
    for table, (frequencies, *_) in enumerate(model.spec.rope_tables):
        values[rope_parameter(table)] = "int32", [round(each / math.tau * 2**32) for each in frequencies]
    for name, each in model.named_modules():
        if isinstance(each, RMSNorm):
            values[f"{name}.weight"] = "float32", [1]
        elif isinstance(each, Linear):
            levels = each.stored_fmt.values if each.fmt.quantized else range(-7, 8)
            scale = float(each.blocks[1] * GROUP * np.mean(np.square(levels))) ** -0.5
            if each.input_scales is not None:
                values[f"{name}.input_scales"] = "float32", [1]
            if each.fmt.quantized:
                values |= {f"{name}.weight": ("uint8", None), f"{name}.scales": ("float16", [-scale, scale])}
            else:
                values[f"{name}.weight"] = "float16", [scale * level for level in levels]
    return {name: Recipe(model.sizes[name], *each) for name, each in values.items()}


def _sources(name: str) -> tuple[Path, dict[str, Path]]:
    """Write what a build is exported from. Return the model's folder, and the other files by their options."""
    shape, check = ("tiny", name) if name in CHECKS else shape_and_check(name)
    folder = scratch_folder() / "gpu" / name
    config = {"model_type": "llama", "max_position_embeddings": 8192} | SHAPES.get(shape, CHECKS[check].config)
    model = _written(folder / "model" / "config.json", config).parent
    spec = read_spec(model, name)
    if name in CHECKS:
        is_tied = spec.tie_word_embeddings
        _checkpoint(model, {key: each for key, each in spec.tensor_shapes.items() if not (is_tied and key == HEAD)})
    files = {}
    if check == "thresholds":
        rules = {
            key: {"mode": 0.05 * (name in CHECKS), "threshold": threshold}
            for key in spec.projection_shapes
            if (threshold := _THRESHOLDS.get(key.rpartition(".")[2]))
        }
        files["thresholds"] = _written(folder / "thresholds.json", rules)
    if check == "experts":
        widths = {"format_version": 1, "bits": [[1, 2, 3, 4], [3, 2, 2, 3]]}
        files["expert-allocation"] = _written(folder / "widths.json", widths)
        files["prune-experts"] = _written(
            folder / "pruning.json", {"format_version": 1, "layers": [{"ratio": 0.4}] * 2}
        )
    if check == "draft":
        files["draft"] = _written(folder / "head" / "config.json", config | {"num_hidden_layers": 1}).parent
        first = {key.removeprefix("model."): each for key, each in spec.tensor_shapes.items() if ".layers.0." in key}
        del first["layers.0.input_layernorm.weight"]
        width = spec.hidden_size
        _checkpoint(files["draft"], first | {"fc.weight": (width, 2 * width), "fc.bias": (width,)})
    return model, files


def _checkpoint(folder: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    """Write random tensors. Unlike those of --random-weights, the norms and biases are random too."""
    random, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        gain = _ATTENTION_GAIN if name.endswith(("q_proj.weight", "k_proj.weight")) else 1
        size = gain * shape[-1] ** -0.5 if len(shape) == 2 and "embed" not in name else 1 if len(shape) == 2 else 0.2
        tensors[name] = (random.normal(0, size, shape) + ("norm" in name)).astype(np.float16)
    _written(folder / "model.safetensors", save(tensors))


def _written(path: Path, contents: bytes | dict[str, Any]) -> Path:
    """Leave a file alone if it has these contents, since a touched one is exported again."""
    data = contents if isinstance(contents, bytes) else json.dumps(contents).encode()
    if not path.exists() or path.read_bytes() != data:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return path
