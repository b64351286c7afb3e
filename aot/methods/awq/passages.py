"""Turns the built-in text into a model's tokens."""

from contextlib import suppress
from itertools import chain

import torch
from tokenizers import Tokenizer
from torch import Tensor

from aot.methods.awq import text
from runtime.format.manifest import TextSettings
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError
from runtime.text.template import ChatTemplate, exchange
from runtime.text.tokenizing import bos_tokens, encode

_MAX_LENGTH = 512  # Tokens in a passage.
_MAX_TOKENS = 2048  # A usual vocabulary needs about half. A coarser one, or a long template, would cost minutes more.
_RANDOM_TOKENS = 1024


def builtin_passages(spec: ModelSpec, tokenizer: Tokenizer | None, settings: TextSettings) -> Tensor:
    """Return `[passages, tokens]`. With no tokenizer that fits, random tokens still show which inputs are large."""
    tokens, bos = list[int](), list[int]()
    if tokenizer:
        pieces = (_chat(settings), text.PROSE, text.CODE, text.LANGUAGES)
        tokens = [token for piece in pieces for token in encode(tokenizer, piece)[: _MAX_TOKENS // len(pieces)]]
        bos = bos_tokens(tokenizer)
    if not tokens or max(tokens + bos) >= spec.vocab_size:
        generator = torch.Generator().manual_seed(0)
        tokens, bos = torch.randint(spec.vocab_size, (_RANDOM_TOKENS,), generator=generator).tolist(), []
    count = -(-len(tokens) // min(_MAX_LENGTH, spec.max_position_embeddings))
    passages = torch.tensor(tokens[: len(tokens) // count * count]).view(count, -1)
    passages[:, : len(bos)] = torch.tensor(bos)
    return passages


def _chat(settings: TextSettings) -> str:
    turns = [*chain(*text.CHATS), "Thanks!"]
    with suppress(IngotError):  # A model with no template, or a broken one, is still exported for raw prompts.
        return ChatTemplate(settings).render(exchange(*turns))
    return "\n\n".join(turns)
