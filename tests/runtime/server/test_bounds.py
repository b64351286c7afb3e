"""Loads that must not take a server's memory, queue or descriptors. It runs under a cap on each."""

import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse
from pathlib import Path

import pytest

from runtime.server.budget import MemoryBudget
from runtime.server.errors import ApiError
from tests.conftest import export
from tests.support.serving import ENDLESS, HI, serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps and reads a process's memory as Linux does")

MB = 10**6
_CAPPED = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, ({700 * MB},) * 2)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
from runtime.server import connections
connections.STALL_SECONDS = connections.FIRST_REQUEST_SECONDS = 3
from ui.cli import main
main()
"""
WORDY = {"prompt": "hi", "logprobs": 20, "stream": True, **ENDLESS}


@pytest.fixture(scope="module")
def server(roomy):
    with serving(export(roomy), "--cache-slots=70000", ingot=[sys.executable, "-c", _CAPPED]) as running:
        running.chat(max_tokens=2, logprobs=True)
        yield running
        running.process.terminate()
        assert (running.process.wait(60), running.log()) == (0, "")


class Growth:
    """How far a server's resident memory has risen, at its highest, since this was made."""

    def __init__(self, server):
        self._folder = Path(f"/proc/{server.process.pid}")
        self._start = self._read("VmRSS")
        self._earlier_peak = self._read("VmHWM")

    def _read(self, name):
        return 1024 * int((self._folder / "status").read_text().partition(f"{name}:")[2].split()[0])

    @property
    def peak(self):
        peak = self._read("VmHWM")
        return (peak if peak > self._earlier_peak else self._read("VmRSS")) - self._start


def test_sixty_four_choices_with_twenty_logprobs_each(server):
    growth, fields = Growth(server), {"n": 64, "logprobs": True, "top_logprobs": 20, "max_tokens": 1000}
    body = {"model": server.model, "messages": HI, "ignore_eos": True, **fields}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        size, tail = 0, b""
        for chunk in response.iter_bytes():
            size, tail = size + len(chunk), (tail + chunk)[-300:]
    assert b'"completion_tokens":64000' in tail
    assert size > 64 * 1000 * 20 * 40
    assert growth.peak < 120 * MB


@pytest.mark.parametrize("route", [pytest.param("completions", marks=pytest.mark.slow), "chat/completions"])
def test_eight_prompts_of_four_megabytes(roomy, route):
    """A window takes a prompt of any length, so each is tokenized whole."""
    text = "The quick brown fox jumps over the lazy dog. " * 87_000
    asked = {"prompt": text} if route == "completions" else {"messages": [{"role": "user", "content": text}]}
    with serving(export(roomy), "--window=256", ingot=[sys.executable, "-c", _CAPPED]) as server, ExitStack() as stack:
        growth, body = Growth(server), {"model": server.model, "stream": True, **asked}
        streams = [server.http.stream("POST", f"/v1/{route}", json=body) for _ in range(8)]
        with ThreadPoolExecutor(8) as pool:
            statuses = {each.status_code for each in pool.map(stack.enter_context, streams)}
        assert {200} <= statuses <= {200, 429}
        assert growth.peak < 250 * MB
        assert server.complete("hi", max_tokens=1).choices
        assert server.log() == ""


def test_unread_streams_pause_and_are_then_dropped(server):
    growth, dropped = Growth(server), server.metric("ingot_requests_dropped_total")
    generated = server.metric("ingot_generated_tokens_total")
    with ExitStack() as connections:
        for _ in range(4):
            connections.enter_context(server.open(n=16, **WORDY))
        server.wait_for(replies_running=0, replies_waiting=0, requests_dropped_total=dropped + 4)
    assert server.metric("ingot_generated_tokens_total") - generated < 4 * 16 * 4000 / 10
    assert growth.peak < 20 * MB


def test_a_reader_that_pauses_gets_everything(server):
    with server.open(n=2, stream_options={"include_usage": True}, **WORDY | {"max_tokens": 1000}) as connection:
        (response := HTTPResponse(connection)).begin()
        time.sleep(1.5)
        *_, usage, done, _ = response.read().split(b"\n\n")
    assert (json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"], done) == (2000, b"data: [DONE]")


def test_more_streams_than_descriptors_wait_their_turn(server):
    with ExitStack() as stack:
        connections = [stack.enter_context(server.open(prompt="hi", stream=True, max_tokens=4)) for _ in range(300)]
        for each in connections:
            (response := HTTPResponse(each)).begin()
            assert response.read().endswith(b"data: [DONE]\n\n")
    assert server.log() == ""


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nHo"], ids=["nothing", "half a request"])
def test_an_idle_connection_is_closed(server, sent):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(sent)
        assert connection.recv(1) == b""


def test_a_request_that_could_never_fit_is_told_what_to_lower(server):
    response = server.post("completions", prompt=[5] * 4000, n=64, echo=True, logprobs=20, metadata=[{}] * 150_000)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_large_requests_leave_room_for_small_ones(anyio_backend):
    budget = MemoryBudget(100 * MB)
    with budget.reserve() as first, budget.reserve() as second, budget.reserve() as small:
        first.add(70 * MB)
        with pytest.raises(ApiError, match="Other requests hold") as raised:
            second.add(10 * MB)
        small.add(MB)
        assert (raised.value.status, budget.used) == (429, 71 * MB)
    assert budget.used == 0
