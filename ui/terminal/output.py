"""Prints replies, tables and messages for the `ingot` commands."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from runtime import Engine, Reply

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_JSON_FIELDS = ("text", "token_ids", "finish_reason", "prompt_tokens", "steps", "prefill_seconds", "decode_seconds")


def printable(text: str, file: TextIO | None = None) -> str:
    """Return the text without control characters for a terminal, and without any that the stream cannot encode."""
    file = file or sys.stdout
    if file.isatty():
        text = _CONTROL_CHARACTERS.sub("", text)
    encoding = file.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)


def show(text: object) -> None:
    print(printable(str(text)))


def tell(text: str, faint: bool = False, end: str = "\n") -> None:
    """Print to stderr, which leaves stdout to the replies."""
    text = printable(text, sys.stderr)
    faint = faint and sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    print(f"\x1b[2m{text}\x1b[0m" if faint else text, end=end, file=sys.stderr, flush=True)


def stream(reply: Reply, engine: Engine, tenant: str | None) -> None:
    """Print the answer, after any thought. That goes to stderr, so that a pipe gets the answer alone."""
    shown, is_open = 0, False
    with closing(reply):
        for piece in reply.pieces():
            if thought := reply.reasoning_content[shown:]:
                tell(thought, faint=True, end="")
                shown, is_open = shown + len(thought), True
            if is_open and (reply.finish_reason or not reply.is_thinking):
                tell("\n")
                is_open = False
            print(printable(piece), end="", flush=True)
    if reply.is_thinking and reply.finish_reason == "length":
        tell("The reply ended in its thought. Give it more tokens, a --thinking-budget, or --no-think.")
    print("" if engine.registry.find(tenant).prompts.tokenizer else ",".join(map(str, reply.token_ids)), flush=True)
    total = reply.prompt_tokens + len(reply.token_ids)
    if not engine.window and total > engine.max_tokens:
        tell(f"The reply stopped at {total} tokens, as the context holds {engine.max_tokens}. --window lets it go on.")


def print_json(reply: Reply, engine: Engine) -> None:
    fields = {name: getattr(reply, name) for name in _JSON_FIELDS}
    if reply.reasoning_content:
        fields |= {"reasoning_content": reply.reasoning_content, "reasoning_tokens": reply.reasoning_tokens}
    print(json.dumps(fields | build_fields(reply, engine)))


def build_fields(reply: Reply, engine: Engine) -> dict[str, Any]:
    """Return the JSON fields that depend on the kind of build."""
    sparsity = {"sparsity": reply.sparsity and asdict(reply.sparsity)} if engine.manifest.thresholds else {}
    skipped = {"experts_skipped": reply.experts_skipped} if engine.manifest.skipping else {}
    return {"random_weights": engine.manifest.random_weights, **sparsity, **skipped}


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        show("  ".join(map(str.ljust, row, widths)).rstrip())
