"""Model shapes to time. Speed does not depend on the weights' values, so they are random."""

import json
from pathlib import Path
from typing import Any

from aot.store import artifacts_folder
from runtime.builds import export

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


def scratch_folder() -> Path:
    return artifacts_folder(None) / "benchmarks"


def random_build(shape: str) -> Path:
    """An int4 build of the shape."""
    config = scratch_folder() / shape / "config.json"
    text = json.dumps({"model_type": "llama", "max_position_embeddings": 8192, **SHAPES[shape]})
    if not config.exists() or config.read_text() != text:
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(text)
    return export(str(config.parent), ["--random-weights"])
