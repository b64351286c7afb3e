"""Model shapes to time. Speed does not depend on the weights' values, so they are random."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from aot.cache.store import artifacts_folder
from runtime.format.builds import export
from runtime.format.delta import TENSORS_FILE, DeltaMetadata
from runtime.format.layout import EMBEDDING, GROUP, HEAD
from runtime.format.manifest import Base

_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES: dict[str, dict[str, Any]] = {
    name: dict(zip(_FIELDS, sizes, strict=True)) | {"vocab_size": vocabulary, "tie_word_embeddings": tied}
    for name, sizes, vocabulary, tied in [
        ("135m", (30, 576, 1536, 9, 3), 49152, True),  # SmolLM2-135M
        ("360m", (32, 960, 2560, 15, 5), 49152, True),  # SmolLM2-360M
        ("1.1b", (22, 2048, 5632, 32, 4), 32000, False),  # TinyLlama
        ("7b", (32, 4096, 11008, 32, 32), 32000, False),  # Llama-2-7B
    ]
}
MIXTRAL = SHAPES["7b"] | {"intermediate_size": 14336, "num_key_value_heads": 8, "num_local_experts": 8}
WITH_MIXTRAL = SHAPES | {"8x7b": MIXTRAL}
PLAIN_INT4 = ("--quantization=int4", "--calibration=none")  # The size of llama.cpp's Q4_0.


def scratch_folder() -> Path:
    return artifacts_folder(None) / "benchmarks"


def random_build(shape: str, *options: str) -> Path:
    """A plain int4 build of the shape."""
    return export(str(config_folder(shape)), ["--random-weights", *PLAIN_INT4, *options])


def config_folder(shape: str, layers: int | None = None) -> Path:
    fields = SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})
    return saved_config(f"{shape}-{layers}" if layers else shape, fields)


def model_type(fields: dict[str, Any]) -> str:
    return "mixtral" if "num_local_experts" in fields else "llama"


def saved_config(name: str, fields: dict[str, Any]) -> Path:
    """Gives its folder."""
    config = scratch_folder() / name / "config.json"
    text = json.dumps({"model_type": model_type(fields), "max_position_embeddings": 8192, **fields})
    if not config.exists() or config.read_text() != text:
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(text)
    return config.parent


def random_delta(base: Base, folder: Path, only_signs: bool = False) -> Path:
    """With signs for every projection, and an embedding, norms and a head of its own.

    With `only_signs` it has the base's, so a real model still writes text.
    """
    random, spec, hidden = np.random.default_rng(0), base.spec, base.spec.hidden_size
    tensors: dict[str, Any] = {name: np.ones(size, np.float16) for name, size in spec.vector_sizes.items()}
    for name, (rows, inputs) in spec.projection_shapes.items():
        tensors[f"{name}.mask"] = random.integers(-(2**31), 2**31, (inputs // GROUP, rows), np.int32)
        tensors[f"{name}.coeff"] = np.array(0.1 * inputs**-0.5, np.float32)
    for name in [EMBEDDING] if spec.tie_word_embeddings else [EMBEDDING, HEAD]:
        tensors[name] = (random.standard_normal((spec.vocab_size, hidden), np.float32) * hidden**-0.5).astype(
            np.float16
        )
    if only_signs:
        tensors = {name: each for name, each in tensors.items() if name.endswith((".mask", ".coeff"))}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / TENSORS_FILE)
    DeltaMetadata().save(folder)
    return folder
