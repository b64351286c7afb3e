"""How a checkpoint's matrices become the step's, and where a tenant's arrays lie. The builder and the runtime share it.

Each Linear of a build with tenants has an arena: i32 words that hold every tenant's arrays for it. An arena starts with
a directory, `[tenant number, Field]`. Number 0 is the base, and its row is all zeros. A bank of experts has one arena,
in whose directory each other tenant has a row for each expert.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

STRIP = 16  # The rows of a block of weights,
GROUP = 32  # and its inputs.
MOST_TENANTS = 256
MOST_RANK = 256  # Of one projection's low-rank pair. A Linear joins up to three.
EXTRA_TOKENS = 1024  # That a tenant may add to the vocabulary.
EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
MIXTURE = "block_sparse_moe"  # In a layer of the published Mixtrals. Other layouts are read under the same names.
ROUTER = "router"


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Field(IntEnum):
    """The word at which an array starts, or 0 if the tenant has none and so goes by the base's."""

    GAINS = 0  # f32 [inputs], of the RMSNorm before the Linear.
    HEAD_GAINS = auto()  # f32 [2, head_dim], of the query and key norms after it.
    BIAS = auto()  # f32 [rows]
    SIGNS = auto()  # u8 [strips, groups, 4, STRIP]. Bit `j` of `[s, g, p, r]` is 1 if input `8p + j` of row `r` adds.
    SIGN_SCALES = auto()  # f32 [rows]
    DOWN = auto()  # f32 [RANK / STRIP, inputs, STRIP]
    UP = auto()  # f32 [strips, RANK, STRIP]
    EMBEDDING = auto()  # These four are in the format of the base's.
    EMBEDDING_SCALES = auto()
    HEAD = auto()
    HEAD_SCALES = auto()
    RANK = auto()  # Not an offset but a count, and a multiple of STRIP.
    HEAD_STRIPS = auto()  # A count too.


@dataclass(frozen=True)
class Projections:
    """Those of a layer that share an input, and so are one Linear. Names are the checkpoint's, within the layer."""

    inputs: int
    rows: dict[str, int]
    norm: str | None = None
    has_bias: bool = False
    is_gated: bool = False  # If so their rows alternate, and otherwise they follow one another.
    head_norms: tuple[str, ...] = ()

    @property
    def outputs(self) -> int:
        return sum(self.rows.values()) // (2 if self.is_gated else 1)


def banks(config: Mapping[str, Any]) -> dict[str, list[Projections]]:
    """A layer's Linears, in the order of their arenas. Each has one matrix, or one for each expert."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[each] * config["head_dim"] for each in ("num_attention_heads", "num_key_value_heads"))
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    head_norms = ("self_attn.q_norm", "self_attn.k_norm") if config["qk_norm"] else ()
    attention = {
        "qkv_proj": [Projections(hidden, qkv, "input_layernorm", config["qkv_bias"], head_norms=head_norms)],
        "o_proj": [Projections(queries, {"self_attn.o_proj": hidden}, has_bias=config["o_bias"])],
    }
    norm, gate_up = "post_attention_layernorm", {"mlp.gate_proj": inner, "mlp.up_proj": inner}
    if not (experts := [f"{MIXTURE}.experts.{number}" for number in range(config.get("num_local_experts", 0))]):
        return attention | {
            "gate_up_proj": [Projections(hidden, gate_up, norm, is_gated=True)],
            "down_proj": [Projections(inner, {"mlp.down_proj": hidden})],
        }
    return attention | {
        ROUTER: [Projections(hidden, {f"{MIXTURE}.gate": len(experts)}, norm)],
        "gate_up_proj": [
            Projections(hidden, {f"{each}.w1": inner, f"{each}.w3": inner}, is_gated=True) for each in experts
        ],
        "down_proj": [Projections(inner, {f"{each}.w2": hidden}) for each in experts],
    }


def projections(config: Mapping[str, Any]) -> dict[str, Projections]:
    """By the name of each of a layer's matrices: its Linear's, and then any expert's number, as in `down_proj.3`."""
    return {
        name if len(bank) == 1 else f"{name}.{number}": each
        for name, bank in banks(config).items()
        for number, each in enumerate(bank)
    }


def is_router(projection: str) -> bool:
    return projection.endswith(f"{MIXTURE}.gate")


def layer_tensors(config: Mapping[str, Any]) -> tuple[dict[str, tuple[int, int]], dict[str, int]]:
    """Over all layers: each projection's rows and inputs, and the length of each norm and bias."""
    matrices, vectors = dict[str, tuple[int, int]](), dict[str, int]()
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        for each in projections(config).values():
            matrices |= {f"{layer}.{part}": (rows, each.inputs) for part, rows in each.rows.items()}
            vectors |= {f"{layer}.{part}.bias": rows for part, rows in each.rows.items() if each.has_bias}
            vectors |= {f"{layer}.{norm}.weight": config["head_dim"] for norm in each.head_norms}
            vectors |= {f"{layer}.{each.norm}.weight": each.inputs} if each.norm else {}
    return matrices, vectors


def arena_count(config: Mapping[str, Any]) -> int:
    """The embedding's comes first, then the layers', then the head's unless that is tied."""
    return int(config["num_hidden_layers"]) * len(banks(config)) + (1 if config["tie_word_embeddings"] else 2)


def head_strips(base_strips: int) -> int:
    """Of the logits that a build with tenants gives. Those past a tenant's own vocabulary are 0."""
    return base_strips + EXTRA_TOKENS // STRIP
