"""Hashes of a prompt's starts, by which the router finds the replica that has it cached.

Where a request goes shows in `cached_tokens`, so these follow the cache's rule: only within a scope, and only whole
blocks or a whole earlier prompt.
"""

import hashlib
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from runtime.scheduler.kv_cache import SHARED_BLOCK
from runtime.server.demo import DemoRequest
from runtime.server.fields import ChatRequest
from runtime.server.service import Question

_TEXT_BLOCK = 4 * SHARED_BLOCK  # Characters. The gateway does not tokenize.
_MOST_MARKS = 1024


class Marks(NamedTuple):
    starts: list[int]  # Those to look up, the shortest first. A turn's `whole` is among those of the next.
    middle: int | None  # Of whole blocks. It finds a document that several prompts start with.
    whole: int  # Of a chat's messages, or of a plain prompt's whole blocks if it has any.


def marks(question: Question, names: Sequence[str], scope: str) -> Marks | None:
    block, prompt = _TEXT_BLOCK, None
    if isinstance(question, ChatRequest | DemoRequest):
        turns = question.turns if isinstance(question, DemoRequest) else question.messages
        texts = [repr((each.role, each.content)) for each in turns]
        prompt, ends = "".join(texts), list(accumulate(map(len, texts)))
    else:
        prompt = question.prompts[0]
        block = _TEXT_BLOCK if isinstance(prompt, str) else SHARED_BLOCK
        ends = list(range(1, min(len(prompt) + 1, block)))  # An earlier prompt may have been shorter than a block.
    blocks = range(block, len(prompt) + 1, block)[-_MOST_MARKS:]
    total, start, found = hashlib.blake2b(repr((scope, list(names))).encode(), digest_size=8), 0, {}
    for end in sorted({*ends[-_MOST_MARKS:], *blocks}):
        piece = prompt[start:end]
        total.update((piece if isinstance(piece, str) else "".join(f"{each}," for each in piece)).encode())
        start, found[end] = end, int.from_bytes(total.digest())
    if not found:
        return None
    middle = found[blocks[(len(blocks) - 1) // 2]] if blocks else None
    return Marks(list(found.values()), middle, found[start])
