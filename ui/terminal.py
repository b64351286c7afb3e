"""What the `ingot` commands print, and the chat in a terminal."""

from __future__ import annotations

import json
import re
import sys
from contextlib import closing, suppress
from statistics import median
from typing import TYPE_CHECKING, Any

from runtime import IngotError, Sampling
from runtime.manifest import TOKENIZER_FILE
from runtime.speed import measure

if TYPE_CHECKING:
    from runtime import Engine, Reply

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_JSON_FIELDS = ("text", "token_ids", "finish_reason", "prompt_tokens", "steps", "prefill_seconds", "decode_seconds")
_BENCH_ROUNDS = 3


def opening(system_prompt: str | None) -> list[dict[str, str]]:
    return [] if system_prompt is None else [{"role": "system", "content": system_prompt}]


def printable(text: str) -> str:
    """A model's text must not be able to command a terminal, nor to crash one that lacks its characters."""
    if sys.stdout.isatty():
        text = _CONTROL_CHARACTERS.sub("", text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)


def stream(reply: Reply, engine: Engine) -> None:
    with closing(reply):
        for piece in reply:
            print(printable(piece), end="", flush=True)
    print("" if TOKENIZER_FILE in engine.manifest.files else ",".join(map(str, reply.token_ids)), flush=True)
    if reply.prompt_tokens + len(reply.token_ids) > engine.max_tokens:
        print(f"The reply stopped because the context of {engine.max_tokens} tokens is full.", file=sys.stderr)


def print_json(reply: Reply, engine: Engine) -> None:
    fields = {name: getattr(reply, name) for name in _JSON_FIELDS}
    print(json.dumps(fields | {"random_weights": engine.manifest.random_weights}))


def chat(engine: Engine, system_prompt: str | None, sampling: Sampling, **limits: Any) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  Gives `input` line editing.
    engine.check_chat()
    print(f"{engine.manifest.label}\n/clear starts again, Ctrl-C stops a reply, Ctrl-D leaves.", file=sys.stderr)
    messages = opening(system_prompt)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").lstrip("\ufeff").strip()
        except EOFError:
            return
        except UnicodeDecodeError:
            raise IngotError(f"The input is not {sys.stdin.encoding} text. Convert it to that encoding.") from None
        if line == "/clear":
            messages = opening(system_prompt)
        elif line:
            turn = {"role": "user", "content": line}
            try:
                reply = engine.chat([*messages, turn], sampling, **limits)
            except IngotError as error:
                print(f"error: {error}", file=sys.stderr)
                continue
            try:
                stream(reply, engine)
            except KeyboardInterrupt:
                print()
            messages += [turn, {"role": "assistant", "content": reply.text}]


def bench(engine: Engine, prompt_tokens: int, new_tokens: int, as_json: bool) -> None:
    sampling = Sampling(seed=0)
    measure(engine, 1, 1, sampling)  # Brings the weights into memory.
    rounds = [measure(engine, prompt_tokens, new_tokens, sampling) for _ in range(_BENCH_ROUNDS)]
    prefill, decode = map(median, zip(*rounds, strict=True))
    if as_json:
        speeds = {"prefill_tokens_per_second": prefill, "decode_tokens_per_second": decode}
        print(json.dumps(speeds | {"random_weights": engine.manifest.random_weights}))
    else:
        print(engine.manifest.label)
        print(f"prefill of {prompt_tokens} tokens: {prefill:.1f} tokens/s")
        print(f"decode of {new_tokens} tokens: {decode:.1f} tokens/s")
