"""Sending a stream, apart from any dialect or engine."""

import asyncio
from types import SimpleNamespace

from runtime.server import response


def test_a_stream_whose_text_is_held_back_is_kept_alive(monkeypatch):
    """The start of a tool call gives events and no text, for as long as it takes."""
    now, bodies = [0.0], []
    monkeypatch.setattr(response, "time", SimpleNamespace(monotonic=lambda: now[0]))

    async def batches():
        for text in ["a", "", "", "", "b"]:
            now[0] += 0.6 * response.MAX_SILENCE_SECONDS
            yield [text]

    async def send(message):
        bodies.append(message.get("body", b""))

    renderer = SimpleNamespace(media_type="", keep_alive=":", render=lambda text: [text], end=lambda _: ".")
    asyncio.run(response._stream(batches(), renderer, send))
    assert b"".join(bodies) == b"a:b."
