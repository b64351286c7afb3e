"""What the `ingot` commands print."""

from __future__ import annotations

import json
import os
import re
import sys
from contextlib import closing
from dataclasses import asdict
from statistics import median
from typing import TYPE_CHECKING, Any, TextIO

from runtime import Sampling
from runtime.speed import measure, reply_to_time, speeds

if TYPE_CHECKING:
    from runtime import Engine, Reply

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_JSON_FIELDS = ("text", "token_ids", "finish_reason", "prompt_tokens", "steps", "prefill_seconds", "decode_seconds")
_BENCH_ROUNDS = 3


def printable(text: str, file: TextIO | None = None) -> str:
    """A model's text must not be able to command a terminal, nor to crash one that lacks its characters."""
    if (file := file or sys.stdout).isatty():
        text = _CONTROL_CHARACTERS.sub("", text)
    encoding = file.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)


def tell(text: str, faint: bool = False) -> None:
    """On stderr, which leaves stdout to the replies."""
    text = printable(text, sys.stderr)
    faint = faint and sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    print(f"\x1b[2m{text}\x1b[0m" if faint else text, file=sys.stderr, flush=True)


def stream(reply: Reply, engine: Engine, tenant: str | None) -> None:
    with closing(reply):
        for piece in reply:
            print(printable(piece), end="", flush=True)
    print("" if engine.roster.find(tenant).prompts.tokenizer else ",".join(map(str, reply.token_ids)), flush=True)
    if not engine.window and (total := reply.prompt_tokens + len(reply.token_ids)) > engine.max_tokens:
        tell(f"The reply stopped at {total} tokens, as the context holds {engine.max_tokens}. --window lets it go on.")


def print_json(reply: Reply, engine: Engine) -> None:
    fields = {name: getattr(reply, name) for name in _JSON_FIELDS}
    print(json.dumps(fields | _remarks(reply, engine)))


def _remarks(reply: Reply, engine: Engine) -> dict[str, Any]:
    sparsity = {"sparsity": reply.sparsity and asdict(reply.sparsity)} if engine.manifest.thresholds else {}
    skipped = {"experts_skipped": reply.experts_skipped} if engine.manifest.skipping else {}
    return {"random_weights": engine.manifest.random_weights, **sparsity, **skipped}


def bench(engine: Engine, tenant: str | None, prompt_tokens: int, new_tokens: int, as_json: bool) -> None:
    sampling = Sampling(seed=0)
    measure(engine, 1, 1, sampling, tenant)  # Brings the weights into memory.
    replies = [
        reply_to_time(engine, prompt_tokens, new_tokens, sampling, tenant, engine.speculation).finish()
        for _ in range(_BENCH_ROUNDS)
    ]
    prefill, decode = map(median, zip(*map(speeds, replies), strict=True))
    if as_json:
        fields = {"prefill_tokens_per_second": prefill, "decode_tokens_per_second": decode}
        print(json.dumps(fields | _remarks(replies[-1], engine)))
    else:
        print(engine.manifest.label)
        print(f"prefill of {prompt_tokens} tokens: {prefill:.1f} tokens/s")
        print(f"decode of {new_tokens} tokens: {decode:.1f} tokens/s")
        if sparsity := replies[-1].sparsity:
            print(f"sparsity reached: {sparsity}")
        if (skipped := replies[-1].experts_skipped) is not None:
            print(f"experts skipped: {skipped:.1%}")
