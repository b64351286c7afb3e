"""The builds that the GPU report runs, and where they lie in its folder. It imports only the standard library."""

from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PACK_FOLDER = ROOT / "gpu-pack"
RECIPE_FILE = "recipe.json"  # In a timed build, it stands for the weights until they are made.
PEER = "llama-bench"
PROMPT_TOKENS, NEW_TOKENS, SHORT_CONTEXT, LONG_CONTEXT = 512, 64, 128, 4096

TINY: dict[str, Any] = dict(
    num_hidden_layers=2,
    hidden_size=256,
    intermediate_size=384,
    num_attention_heads=4,
    num_key_value_heads=2,
    vocab_size=512,
    tie_word_embeddings=False,
)
_ODD = dict(model_type="qwen3", hidden_size=72, intermediate_size=77, head_dim=24, vocab_size=401, attention_bias=True)
_WIDE_HEADS = dict(num_hidden_layers=3, num_attention_heads=2, num_key_value_heads=1, intermediate_size=256)
_HYBRID = dict(model_type="qwen3_5_text", full_attention_interval=2, linear_num_key_heads=1, linear_num_value_heads=2)


class Check(NamedTuple):
    """A tiny build whose logits are compared with the CPU's."""

    tolerance: float  # On a row's error, relative to its size. Rounding activations to int8 alone gives about 0.03.
    config: dict[str, Any] = TINY
    quantization: str = "auto"
    precision: str = "f16"
    kv_cache: str = "auto"
    like: str | None = None  # The check whose model it has, if it splits that between the GPU and the CPU.


# Between them, these hold every quantized format.
FORMAT_CHECKS = ("formats-1", "formats-2", "formats-3")
CHECKS = {
    "int4": Check(0.1),
    "f16": Check(0.01, quantization="none"),
    "f32": Check(0.001, TINY | _ODD | {"tie_word_embeddings": True}, "none", "f32"),
    "thresholds": Check(0.2),  # Rounding moves some inputs across their thresholds.
    "tenants": Check(0.15),
    "experts": Check(0.1, TINY | dict(model_type="mixtral", intermediate_size=128, num_local_experts=4)),
    "draft": Check(0.1),
    "int8-cache": Check(0.02, quantization="none", kv_cache="int8"),
    "hybrid": Check(0.01, TINY | _HYBRID, "none"),  # Its heads are as wide as Qwen 3.5's.
    "split": Check(0.1, like="int4"),
    "cpu-experts": Check(0.1, like="experts"),
    **dict.fromkeys(FORMAT_CHECKS, Check(0.1, TINY | _WIDE_HEADS)),
}
# A timed build is named for its shape, and for the check whose options it has. A software device gets only "tiny".
TIMED = {
    "tiny": ("tiny-int4", "tiny-f16", "tiny-thresholds"),
    "1.1b": ("1.1b-int4", "1.1b-f16", "1.1b-thresholds"),
    "7b": ("7b-int4",),
}
TIMED_TOLERANCES = {"int4": 0.1, "f16": 0.01, "thresholds": 0.35}  # Two CPU targets differ by 0.2 in the last.
THREADS_BUILD = "1.1b-int4"


def shape_and_check(timed: str) -> tuple[str, str]:
    shape, _, check = timed.partition("-")
    return shape, check


def build_folder(root: Path, target: str, name: str) -> Path:
    """Return a build's place. A target is written as `backend:target`."""
    return root / "builds" / target.replace(":", "_") / name
