"""Bad requests, lost clients, a full queue and shutting down."""

import json
import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import reduce

import httpx
import openai
import pytest

from tests.conftest import INGOT, assert_refused, export, random_tokens, run
from tests.support.serving import ENDLESS, HI, alone_and_in_replicas, events_of, serving
from ui.cli import main

SECRET = "a private matter"
TOOL = {"type": "function", "function": {"name": "f"}}
DEEP = reduce(lambda inner, _: {"type": "array", "items": inner}, range(60), {})


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def chained(length):
    links = {str(each): {"items": {"$ref": f"#/$defs/{each + 1}"}} for each in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def saying(content, role="user", **fields):
    return {"messages": [{"role": role, "content": content, **fields}]}


# The fields, the `param` that is blamed, and part of the message.
BAD_CHATS = [
    ({"messages": []}, "messages", "at least 1 item"),
    ({"messages": "hi"}, "messages", "valid list"),
    ({"messages": [3]}, "messages[0]", "dictionary"),
    (saying("hi", "robot"), "messages[0].role", "'user'"),
    (saying(None), "messages[0].content", "no content"),
    (saying(" "), None, "empty"),
    (saying([{"type": "image_url", "image_url": {"url": "x"}}]), "messages[0].content[0]", "only text"),
    (saying([{"type": "text"}]), "messages[0].content[0].text", "required"),
    (saying("hi", images=["x"]), "messages[0].images", "does not support"),
    (saying("1", "tool", tool_call_id="x"), "messages[0].tool_call_id", "an assistant's call"),
    (saying(SECRET * 500), None, "but the model holds 4096"),
    (saying("a" * 500_000), None, "has over"),
    (saying(3), "messages[0].content", "a valid list or a valid string"),
    ({"temperature": 2.5}, "temperature", "less than or equal to 2"),
    ({"temperature": "1"}, "temperature", "number"),
    ({"max_tokens": 0}, "max_tokens", "greater than or equal to 1"),
    ({"n": 65}, "n", "64"),
    ({"stop": [""]}, "stop[0]", "at least 1 character"),
    ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    ({"logit_bias": {"400": 1}}, None, "not a token id"),
    ({"logit_bias": {"the": 1}}, "logit_bias.the", "pattern"),
    ({"mirostat": 2}, "mirostat", "does not support"),
    ({"reasoning_effort": "utmost"}, "reasoning_effort", "'high'"),
    ({"thinking_token_budget": -2}, "thinking_token_budget", "greater than or equal to -1"),
    ({"chat_template_kwargs": {"messages": []}}, None, "cannot set messages"),
    ({"continue_final_message": True}, None, "Only an assistant's text"),
    ({"add_generation_prompt": False}, "add_generation_prompt", "and only then"),
    ({"modalities": ["audio"]}, "modalities[0]", "'text'"),
    ({"tools": [TOOL]}, "tools", "does not support tools"),
    ({"tool_choice": "required"}, "tool_choice", "not in tools"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "needs json_schema"),
    ({"response_format": {"type": "json_object"}, "ignore_eos": True}, None, "stop token"),
    (with_schema(DEEP), "response_format.json_schema.schema", "61 levels of JSON, but may have 48"),
    (with_schema({"const": "x" * 100_000}), "response_format.json_schema.schema", "may have 100,000"),
    (with_schema(chained(2000)), "response_format.json_schema.schema", "objects, but may have 1,000"),
    (with_schema({"pattern": "a?" * 501}), "response_format.json_schema.schema", "1,002 characters in one pattern"),
    (with_schema({"type": "array", "uniqueItems": True}), "response_format.json_schema.schema", "uniqueItems"),
    (with_schema({"$ref": "#/nowhere"}), "response_format.json_schema.schema", "cannot be enforced"),
    (with_schema({"$ref": "#"}), None, "cannot be met"),
]
BAD_BODIES = [
    b"",
    b"[]",
    b"{",
    b"\xff\xfe",
    b"[" * 5000,
    b'{"model": "roomy", "prompt": "\\ud83e"}',
    b'{"model": "roomy", "prompt": "a", "temperature": NaN}',
    b'{"model": "roomy", "prompt": "a", "seed": ' + b"9" * 5000 + b"}",
    b'{"model": "roomy", "prompt": "a", "max_tokens": 1e999}',
    b'{"model": "roomy", "prompt": ""}',
    b'{"model": "roomy", "prompt": [400]}',
    b'{"model": "roomy", "prompt": [[]]}',
    b'{"model": "roomy", "prompt": "a", "suffix": "b"}',
    b'{"model": "roomy", "prompt": "a", "best_of": 2}',
    b'{"model": "roomy", "prompt": ["a", "b"], "n": 64}',
]


@pytest.fixture(scope="module", params=alone_and_in_replicas(pytest.mark.slow))
def server(roomy, request):
    with serving(export(roomy), "--cache-slots=4096", *request.param) as running:
        yield running
        assert running.log() == ""  # So it holds no fault.
        assert SECRET not in running.whole_log()


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(("fields", "param", "cause"), BAD_CHATS, ids=[each[2] for each in BAD_CHATS])
def test_a_bad_chat_is_refused_by_name(server, fields, param, cause):
    error = error_of(server.post("chat/completions", **{"messages": HI, "stream": True} | fields))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert cause in error["message"]
    assert (error["code"] == "context_length_exceeded") == ("holds" in error["message"])


@pytest.mark.parametrize("body", BAD_BODIES, ids=range(len(BAD_BODIES)))
def test_a_bad_body_is_refused(server, body):
    error_of(server.http.post("/v1/completions", content=body))


def test_the_deepest_schema_that_is_allowed(server):
    assert server.chat(max_tokens=2, **with_schema(chained(498))).choices


def test_a_body_as_people_save_and_send_it(server):
    """With a BOM and CRLF, and as `curl -d` labels it."""
    body = json.dumps({"model": "roomy", "prompt": "é", "max_tokens": 2.0, "stop": None}, indent=1)
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = server.http.post(
        "/v1/completions", content=body.replace("\n", "\r\n").encode("utf-8-sig"), headers=headers
    )
    assert response.json()["usage"]["completion_tokens"] == 2


def test_a_body_over_the_limit_and_a_wrong_route(server):
    for content in (b" " * (4 * 2**20 + 1), iter([b" " * 2**20] * 5)):
        assert "4,194,304 bytes" in error_of(server.http.post("/v1/completions", content=content), 413)["message"]
    assert "/v1/chat/completions" in error_of(server.http.post("/v1/moderations", json={}), 404)["message"]
    error_of(server.http.get("/v1/completions"), 405)


def test_only_local_pages_may_use_a_server_that_has_no_key(server):
    local = server.http.get("/v1/models", headers={"Origin": "http://localhost:3000"})
    assert local.headers["access-control-allow-origin"] == "http://localhost:3000"
    error_of(server.http.get("/v1/models", headers={"Origin": "http://localhost.example.invalid"}), 403)


def test_fifty_dropped_connections_leave_no_slot_in_use(server):
    """Streamed and not, while generating and while waiting for room."""
    expected, dropped = server.complete("hi", temperature=0).choices, server.metric("ingot_requests_dropped_total")
    with ExitStack() as connections:
        for seed in range(50):
            fields = {"prompt": random_tokens(200, seed), "n": 4, "stream": seed % 2 == 0}
            connections.enter_context(server.open(**fields, **ENDLESS))
        server.wait_for_replies(4 * 49 + 1)
        assert server.metric("ingot_cache_slots_in_use") > 0
    server.wait_for(cache_slots_in_use=0, replies_running=0, replies_waiting=0, requests_dropped_total=dropped + 50)
    assert server.complete("hi", temperature=0).choices == expected


@pytest.mark.skipif(sys.platform != "linux", reason="Prometheus reads a process's memory only on Linux")
def test_two_thousand_mixed_requests_give_no_500_and_flat_memory(server):
    if "--replicas=2" in server.process.args:
        pytest.skip(
            "a replica's resident memory counts Ray's shared store, which long prompts touch; the soak does not"
        )

    def ask(seed):
        rng = random.Random(seed)
        text = f"{SECRET} {rng.random()} " * rng.randint(1, 4)
        options = {"stream": rng.random() < 0.5, "max_tokens": rng.randint(1, 8), "n": rng.choice([1, 1, 2])}
        match rng.randrange(8):
            case 0:
                return server.http.post("/v1/completions", content=rng.choice(BAD_BODIES)).status_code == 400
            case 1:
                fields = {"messages": HI} | rng.choice(BAD_CHATS)[0]
                return server.post("chat/completions", **fields).status_code == 400
            case 2:
                return server.open(prompt=text, **options | ENDLESS).close() is None
            case 3:
                response = server.post("completions", prompt=text, logprobs=2, **options)
            case 4:
                response = server.post("chat/completions", **saying(text), **with_schema({"const": text}), **options)
            case _:
                response = server.post("chat/completions", **saying(f"</s>{text}"), **options)
        return response.status_code == 200 and '"error"' not in response.text

    sizes = []
    with ThreadPoolExecutor(8) as pool:
        for first in range(0, 2000, 500):
            assert all(pool.map(ask, range(first, first + 500)))
            server.wait_for(cache_slots_in_use=0, replies_running=0, replies_waiting=0)
            sizes.append(server.metric("process_resident_memory_bytes"))
    assert sizes[-1] - sizes[0] < 8 * 2**20, sizes


def test_schemathesis_finds_no_fault(parrot, parrots, tmp_path):
    """A request can fit the document and still be refused, for a token id or a schema, so that check is left out.

    The cache is small, or a request that is drawn at random could rightly take minutes.
    """
    tenants = [f"--delta=short={parrots['short']}", f"--delta-dir={parrots['short'].parent}", "--cache-slots=96"]
    options = ["--exclude-checks=positive_data_acceptance", "--max-examples=40", "--seed=1", "--request-timeout=120"]
    with serving(export(parrot, "--tenants=4"), *tenants) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--checks=all"]
        result = run([*command, *options, "--suppress-health-check=all"], cwd=tmp_path, env={"NO_PROXY": "127.0.0.1"})
        assert server.log() == ""
    assert result.returncode == 0, result.stdout[-6000:]
    assert "Tested: 24" in result.stdout


def test_a_key_a_full_queue_and_a_graceful_end(roomy):
    with serving(export(roomy), "--queue=64", key="open-sesame") as server:
        with pytest.raises(openai.AuthenticationError) as raised:
            server.client.with_options(api_key="open").models.list()
        assert raised.value.code == "invalid_api_key"
        with httpx.Client(base_url=server.url, trust_env=False) as stranger:
            assert [stranger.get(each).status_code for each in ("/health", "/metrics")] == [200, 401]

        with server.open(prompt="hi", n=63, **ENDLESS):
            server.wait_for_replies(63)
            with pytest.raises(openai.RateLimitError) as raised:
                server.chat(n=2)
            stream = server.chat(stream=True, stream_options={"include_usage": True}, extra_body=ENDLESS)
        assert raised.value.response.headers["retry-after"] == "1"

        server.process.terminate()
        assert events_of(stream)[-1]["usage"]["completion_tokens"] == 4000
        assert (server.process.wait(30), server.process.stdout.read(), server.log()) == (0, "", "")


def test_a_second_signal_ends_replies_with_an_error(roomy):
    with serving(export(roomy)) as server, socket.create_connection(("127.0.0.1", server.port)) as stalled:
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        stream = server.chat(n=64, stream=True, extra_body=ENDLESS)
        server.process.send_signal(signal.SIGINT)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert (server.process.wait(30), server.log()) == (0, "")


def test_what_cannot_be_served_is_refused_before_the_model_is_built():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(run([*INGOT, "serve", "nothing", "--port", taken.getsockname()[1]]), "another --host or --port")
    with pytest.raises(SystemExit, match=r"^error: The API key is empty"):
        main(["serve", "nothing", "--api-key", ""])
