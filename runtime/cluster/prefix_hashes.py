"""Hashes of a prompt's prefixes, by which the router finds the replica that has it cached.

Where a request goes shows in `cached_tokens`, so these follow the prefix cache's rule: only within a scope, and only
whole blocks or a whole earlier prompt.
"""

import hashlib
from itertools import accumulate
from typing import NamedTuple

from runtime.scheduler.kv_cache import SHARED_BLOCK
from runtime.server.protocol import ChatRequest, CompletionRequest, RequestGroup

_TEXT_BLOCK = 4 * SHARED_BLOCK  # Characters. The gateway does not tokenize.
_MAX_PREFIXES = 1024


class PrefixHashes(NamedTuple):
    prefixes: list[int]  # Those to look up, the shortest first. A turn's `whole` is among those of the next.
    middle: int | None  # Of half the whole blocks. It finds a document that several prompts start with.
    whole: int  # Of a chat's messages, or of a plain prompt's whole blocks if it has any.


def prefix_hashes(group: RequestGroup) -> PrefixHashes | None:
    """Hash the group's first prompt. Return None if that is empty, or if nothing is generated from it."""
    request = group.requests[0]
    prompt: str | list[int]
    if isinstance(request, ChatRequest):
        texts = [repr((message.role, message.content)) for message in request.messages]
        prompt, block = "".join(texts), _TEXT_BLOCK
        ends = list(accumulate(map(len, texts)))
    elif not isinstance(request, CompletionRequest):
        return None
    else:
        prompt = request.prompt
        block = _TEXT_BLOCK if isinstance(prompt, str) else SHARED_BLOCK
        ends = list(range(1, min(len(prompt) + 1, block)))  # An earlier prompt may have been shorter than a block.
    block_ends = range(block, len(prompt) + 1, block)[-_MAX_PREFIXES:]
    hasher = hashlib.blake2b(repr((group.scope, group.models)).encode(), digest_size=8)
    start, hashes = 0, {}
    for end in sorted({*ends[-_MAX_PREFIXES:], *block_ends}):
        piece = prompt[start:end]
        hasher.update((piece if isinstance(piece, str) else "".join(f"{each}," for each in piece)).encode())
        hashes[end] = int.from_bytes(hasher.digest())
        start = end
    if not hashes:
        return None
    middle = hashes[block_ends[(len(block_ends) - 1) // 2]] if block_ends else None
    return PrefixHashes(list(hashes.values()), middle, hashes[start])
