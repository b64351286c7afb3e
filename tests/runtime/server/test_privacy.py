"""What one client can learn of another's prompts, and who may use a server at all."""

import socket
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.cluster.prefix_hashes import prefix_hashes
from runtime.server.protocol import ChatMessage, ChatRequest, CompletionRequest, RequestGroup
from tests.conftest import GREEDY, export, random_tokens
from tests.support.serving import alone_and_in_replicas, serving
from ui.cli import main


@pytest.fixture(scope="module", params=alone_and_in_replicas(pytest.mark.slow))
def server(roomy, request):
    with serving(export(roomy), *request.param) as running:
        yield running


def cached(server, prompt, key="", **fields):
    body = {"model": server.model, "max_tokens": 1, "prompt": prompt, **fields}
    response = server.http.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"} if key else {})
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("lead", [0, 10, 32, 45])
def test_a_pin_cannot_be_guessed_a_digit_at_a_time(server, lead):
    """Even within one scope, where a guess counts only once it is right up to the end of its block."""
    start = f"{'Z' * lead}My PIN is "
    cached(server, f"{start}4821, so keep it safe.", user=lead)
    for known in ("", "4", "48", "482"):
        assert {cached(server, f"{start}{known}{digit}?", user=lead) for digit in string.digits} <= {0, 32}


@pytest.mark.parametrize("name", ["key", "user", "safety_identifier", "prompt_cache_key", "cache_salt"])
def test_prompts_are_shared_only_within_a_scope(server, name):
    prompt = random_tokens(100, len(name))
    scopes = [{name: "one"}, {name: "two"}, {}, {name: "one"}]
    assert [cached(server, prompt, **each) for each in scopes] == [0, 0, 0, 99]


def test_the_parts_of_a_scope_do_not_run_together(server):
    prompt = random_tokens(100, 30)
    scopes = [{"user": "ab"}, {"user": "a", "cache_salt": "b"}, {"cache_salt": "ab"}, {"key": "ab"}]
    assert [cached(server, prompt, **each) for each in scopes] == [0, 0, 0, 0]


def test_cache_prompt_false_neither_takes_nor_leaves_a_prefix(server):
    prompt = random_tokens(100, 31)
    assert [cached(server, prompt, cache_prompt=each) for each in (False, False, True, False, True)] == [0, 0, 0, 0, 99]


def test_a_part_is_reused_in_blocks_and_a_whole_prompt_entirely(server):
    prompt = random_tokens(75, 32)
    cached(server, prompt)
    assert cached(server, prompt + random_tokens(9, 33)) == 75
    assert cached(server, [*prompt[:74], 1, 1]) == 64
    assert cached(server, prompt[:40]) == 32


def test_a_follow_up_reuses_the_turn_before_it(server):
    question = [{"role": "user", "content": "Name three rivers."}]
    first = server.chat(question, max_tokens=1, user="chatting")
    later = [*question, {"role": "assistant", "content": "No."}, {"role": "user", "content": "Please."}]
    usage = server.chat(later, max_tokens=1, user="chatting").usage
    assert usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def routes_alike(earlier, later, scopes=("", "")):
    """Whether the router would send `later` to where `earlier` went."""
    known, asked = (
        prefix_hashes(RequestGroup([each], scope, False)) for each, scope in zip((earlier, later), scopes, strict=True)
    )
    return bool({known.middle, known.whole} & set(asked.prefixes))


@given(st.integers(1, 200), st.integers(0, 200))
def test_the_router_follows_the_caches_rule(length, common):
    tokens, common = random_tokens(length), min(common, length)
    earlier, later = (
        CompletionRequest(model="base", sampling=GREEDY, prompt=each) for each in (tokens, [*tokens[:common], 1])
    )
    at_block = CompletionRequest(model="base", sampling=GREEDY, prompt=[*tokens[: common - common % 32], 1])
    assert routes_alike(earlier, later) == (common == length or routes_alike(earlier, at_block))
    assert not routes_alike(earlier, later, ("one", "two"))


def test_the_router_knows_a_chat_by_its_whole_turns():
    def chat(*texts):
        return ChatRequest(model="base", sampling=GREEDY, messages=[ChatMessage("user", each) for each in texts])

    assert routes_alike(chat("Hi", "My PIN is 4821"), chat("Hi", "My PIN is 4821", "Thanks"))
    assert not routes_alike(chat("Hi", "My PIN is 4821"), chat("Hi", "My PIN is 4"))


@pytest.mark.parametrize("options", [[], ["--replicas=1"]], ids=["alone", "replicas"])
@pytest.mark.parametrize("key", ["", " \n"])
def test_an_empty_key_is_not_taken_for_none(options, key, monkeypatch):
    monkeypatch.setenv("INGOT_API_KEY", key)
    with pytest.raises(SystemExit, match=r"^error: The API key is empty"):
        main(["serve", "nothing", "--port=0", *options])


def test_without_a_key_only_the_machines_own_names_are_answered(server):
    own = ["localhost", "LOCALHOST.:80", "127.0.0.1:1", "[::1]:8000", "host.docker.internal", socket.gethostname()]
    foreign = ["example.invalid", "localhost.example.invalid", "127.0.0.1.example.invalid:8000"]
    statuses = {host: server.http.get("/v1/models", headers={"Host": host}).status_code for host in own + foreign}
    assert statuses == dict.fromkeys(own, 200) | dict.fromkeys(foreign, 403)
