"""The sizes and names that the builder and the runtime share, and where a tenant's arrays lie.

Each Linear of a build with tenants has a delta buffer: i32 words that hold every tenant's arrays for it. It starts with
a directory, `[tenant number, Field]`. Number 0 is the base, and its row is all zeros. Stacked experts share one buffer,
in whose directory each other tenant has a row for each expert. A layer's vectors that no Linear holds share one in the
same way, each as a NORM_WEIGHT.
"""

from enum import IntEnum, auto

BLOCK_ROWS = 16  # The rows of a block of weights,
GROUP = 32  # and its inputs.
MAX_TENANTS = 256
MAX_EXPERTS, MAX_TOP_K = 512, 10
MAX_RANK = 256  # Of one projection's low-rank pair. A Linear joins up to four.
EXTRA_TOKENS = 1024  # That a tenant may add to the vocabulary.
EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
MOE_BLOCK = "block_sparse_moe"  # In a layer of the published Mixtrals. Other layouts are read under the same names.
ROUTER, ROUTER_NORM, SHARED_EXPERT_GATE = "router", "router_norm", "mlp.shared_expert_gate"
DELTA_NET_BLOCK, DELTA_NET_NORM = "linear_attn", "norm.weight"
# Gemma 4's checkpoints have each of these once, with every layer's part. They are read as a tensor for each layer.
PER_LAYER_TABLE, PER_LAYER_PROJECTION = "embed_tokens_per_layer", "per_layer_model_projection"


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Field(IntEnum):
    """A column of the directory: the word at which an array starts, or 0 if the tenant uses the base's."""

    NORM_WEIGHT = 0  # f32 [inputs], of the RMSNorm before the Linear.
    QK_NORM_WEIGHT = auto()  # f32 [2, head_dim], of the query and key norms after it.
    BIAS = auto()  # f32 [rows]
    # u8 [row_blocks, groups, 4, BLOCK_ROWS]. Bit `j` of `[b, g, p, r]` is 1 if input `8p + j` of row `r` adds.
    SIGNS = auto()
    SIGN_SCALES = auto()  # f32 [rows]
    DOWN = auto()  # f32 [RANK / BLOCK_ROWS, inputs, BLOCK_ROWS]
    UP = auto()  # f32 [row_blocks, RANK, BLOCK_ROWS]
    EMBEDDING = auto()  # These four are in the format of the base's.
    EMBEDDING_SCALES = auto()
    HEAD = auto()
    HEAD_SCALES = auto()
    RANK = auto()  # Not an offset but a count, and a multiple of BLOCK_ROWS.
    HEAD_BLOCKS = auto()  # A count too.


def is_router(projection: str) -> bool:
    return projection.endswith((f"{MOE_BLOCK}.gate", SHARED_EXPERT_GATE))


def head_blocks(base_blocks: int) -> int:
    """Return the row blocks of logits that a build with tenants gives. Those past a tenant's vocabulary are 0."""
    return base_blocks + EXTRA_TOKENS // BLOCK_ROWS
