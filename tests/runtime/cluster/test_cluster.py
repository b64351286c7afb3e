"""`ingot serve --replicas`, on the Ray that it starts. The tests share one server, and the last one ends it."""

import ipaddress
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse

import httpx
import openai
import psutil
import pytest

from runtime import Engine
from runtime.server.connections import STALL_SECONDS
from runtime.system import cpu
from tests.conftest import GREEDY, export, random_tokens
from tests.runtime.server.test_faults import BAD_CHATS, error_of
from tests.support import tiny, tuning
from tests.support.clustering import (
    asking,
    ending_of,
    family,
    frozen,
    hanging,
    kill,
    long_stream,
    replicas_under,
    survive,
    text_of,
    wait_until,
)
from tests.support.serving import ENDLESS, HI, TWO_CORES, serving
from ui.cli import main

pytestmark = [
    TWO_CORES,
    pytest.mark.skipif(sys.platform != "linux", reason="reads other processes as Linux shows them"),
]


@pytest.fixture(scope="module")
def build(roomy):
    return export(roomy, "--tenants=4")


@pytest.fixture(scope="module")
def delta(roomy, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("deltas"), tiny.random_model("llama", max_position_embeddings=4096)
    model.model.layers[0].mlp.down_proj.weight.data *= -1
    tuning.create(roomy, tiny.save(model, folder / "tuned"), folder / "delta", "--steps=0")
    return folder / "delta"


@pytest.fixture(scope="module")
def engine(build, delta):
    return Engine(build, deltas={"tuned": delta})


@pytest.fixture(scope="module")
def server(build, delta):
    with serving(
        build,
        "--replicas=2",
        "--queue=64",
        "--step-timeout=15",
        "--threads=1",
        f"--delta-dir={delta.parent}",
        key="open-sesame",
    ) as server:
        added = server.http.put("/v1/tenants/tuned", json={"path": delta.name})
        assert added.status_code == 200, added.text
        yield server


def served_by(server, work):
    """Return the replicas that generated while it ran."""
    before = server.by_replica("ingot_generated_tokens_total")
    work()
    return {name for name, total in server.by_replica("ingot_generated_tokens_total").items() if total > before[name]}


def test_all_of_ray_keeps_to_loopback_and_no_replica_loads_the_toolchain(server):
    processes = family(server.process)
    ends = [end for each in processes for one in each.net_connections() for end in (one.laddr, one.raddr) if end]
    assert len(ends) > 10
    assert [each for each in ends if not ipaddress.ip_address(each.ip.removeprefix("::ffff:")).is_loopback] == []
    assert not any("dashboard.py" in " ".join(each.cmdline()) for each in processes)  # It holds the usage reporter.
    replicas = replicas_under(server.process)
    assert len(replicas) == 2
    for each in replicas:
        assert not [one.path for one in each.memory_maps() if "libtorch" in one.path or "iree/compiler" in one.path]
        assert all(psutil.Process(one.id).cpu_affinity() == each.cpu_affinity() for one in each.threads())


def test_follow_ups_find_their_prefix_and_share_out_the_load(server):
    """All the chats start with one system prompt, and so would meet on one replica if that were the key."""

    def converse(seed):
        rng, hits, known = random.Random(seed), [], 0
        messages, prompt = [{"role": "system", "content": "Answer briefly. " * 5}], random_tokens(20, 100 + seed)
        for _ in range(5):
            if seed % 2:
                usage = server.complete(prompt, max_tokens=8).usage
                prompt = prompt + random_tokens(30, seed)
            else:
                messages.append({"role": "user", "content": f"Tell me of {rng.random()} and {rng.random()}"})
                usage = (answer := server.chat(messages, max_tokens=8)).usage
                messages.append({"role": "assistant", "content": answer.choices[0].message.content or "So."})
            hits.append(usage.prompt_tokens_details.cached_tokens >= known - 1)  # The last token may join the next.
            known = usage.prompt_tokens
        return hits[1:]

    hits = []
    with ThreadPoolExecutor(8) as pool:
        assert (
            len(served_by(server, lambda: hits.extend(each for one in pool.map(converse, range(24)) for each in one)))
            == 2
        )
    assert sum(hits) >= 0.9 * len(hits) > 0


def test_errors_are_those_of_one_machine(server):
    for fields, param, cause in BAD_CHATS:
        error = error_of(server.post("chat/completions", **{"messages": HI, "stream": True} | fields))
        assert (error["param"], cause in error["message"]) == (param, True), error
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        assert [stranger.get(each).status_code for each in ("/health", "/metrics")] == [200, 401]
    assert server.log() == ""


def test_a_tenant_goes_to_the_replica_that_holds_it(server):
    def ask_often():
        for seed in range(12):
            server.post("completions", model="tuned", prompt=random_tokens(20, seed), max_tokens=1)

    assert len(served_by(server, ask_often)) == 1


def test_both_replicas_give_the_engines_greedy_answers(server, engine):
    chats = [[{"role": "user", "content": f"Count to {each}."}] for each in range(12)]
    cases, answers = [(messages, name) for messages in chats for name in (server.model, "tuned")], []

    def ask(messages, name):
        stream = server.client.chat.completions.create(
            model=name, messages=messages, temperature=0, max_tokens=40, stream=True
        )
        return "".join(each.choices[0].delta.content or "" for each in stream)

    with ThreadPoolExecutor(8) as pool:
        assert len(served_by(server, lambda: answers.extend(pool.map(ask, *zip(*cases, strict=True))))) == 2
    assert answers == [engine.chat(each, GREEDY, max_tokens=40, tenant=name).finish().text for each, name in cases]
    assert answers[0::2] != answers[1::2]


def test_full_queues_refuse_and_lost_clients_free_them(server):
    assert server.metric("ingot_requests_dropped_total") == 0
    with ExitStack() as connections:
        for number in (1, 2):  # The second goes to the other replica, though it follows the first.
            connections.enter_context(server.open(prompt=[5] * 40 * number, n=63, stream=number == 1, **ENDLESS))
            server.wait_for_replies(63 * number)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            server.chat(n=2)
    server.wait_for(cache_slots_in_use=0, replies_running=0, replies_waiting=0, requests_dropped_total=2)


def test_a_burst_is_split_evenly_even_after_clients_have_left(server):
    with ExitStack() as connections:  # These go to one replica, which a router that went on counting them would avoid.
        for number in range(1, 7):
            connections.enter_context(server.open(prompt=[9] * 16 * number, stream=number % 2 == 0, n=4, **ENDLESS))
            server.wait_for_replies(4 * number)
    server.wait_for(replies_running=0, replies_waiting=0)
    before = server.by_replica("ingot_first_token_seconds_count")
    with ExitStack() as connections:
        for seed in range(16):
            connections.enter_context(server.open(prompt=random_tokens(20, 200 + seed), n=2, **ENDLESS))
        server.wait_for(first_token_seconds_count=sum(before.values()) + 16)
    after = server.by_replica("ingot_first_token_seconds_count")
    assert [after[each] - before[each] for each in after] == [8, 8]
    server.wait_for(replies_running=0, replies_waiting=0)


def test_a_long_prompt_counts_for_many_short_ones(server):
    before = server.by_replica("ingot_first_token_seconds_count")
    with ExitStack() as connections:
        for number, length in enumerate([2000, *[20] * 4], 1):
            connections.enter_context(
                server.open(
                    prompt=random_tokens(length, 300 + number),
                    n=8 if length > 20 else 1,
                    stream=True,
                    logprobs=20,
                    **ENDLESS,
                )
            )
            server.wait_for(first_token_seconds_count=sum(before.values()) + number)
    after = server.by_replica("ingot_first_token_seconds_count")
    assert sorted(after[each] - before[each] for each in after) == [1, 4]
    server.wait_for(replies_running=0, replies_waiting=0)


@pytest.mark.slow
def test_a_replica_that_is_slow_to_answer_keeps_its_part_of_a_burst(server):
    before, (slow, _) = server.by_replica("ingot_first_token_seconds_count"), replicas_under(server.process)
    time.sleep(11)  # Serve then forgets the queues' lengths.
    slow.suspend()
    with ExitStack() as connections:
        for seed in range(16):
            connections.enter_context(server.open(prompt=random_tokens(20, 400 + seed), **ENDLESS))
        time.sleep(0.6)
        slow.resume()
        server.wait_for(first_token_seconds_count=sum(before.values()) + 16)
    after = server.by_replica("ingot_first_token_seconds_count")
    assert [after[each] - before[each] for each in after] == [8, 8]
    server.wait_for(replies_running=0, replies_waiting=0)


def test_an_unread_stream_pauses_its_replica_and_goes_on_when_it_is_read(server):
    def generated():
        return server.metric("ingot_generated_tokens_total") - before

    def has_paused():
        count = generated()
        time.sleep(1)
        return count == generated() > 0

    before = server.metric("ingot_generated_tokens_total")
    with server.open(prompt="hi", n=4, logprobs=20, stream=True, max_tokens=1500, ignore_eos=True) as connection:
        wait_until(has_paused)
        assert generated() < 3000
        (response := HTTPResponse(connection)).begin()
        assert response.read().endswith(b"data: [DONE]\n\n")
    assert generated() == 6000


def test_a_whole_response_larger_than_a_replica_may_send_ahead(server):
    options = {"n": 16, "max_tokens": 100, "logprobs": 20, "echo": True, "ignore_eos": True, "temperature": 0}
    began, choices = time.monotonic(), server.post("completions", prompt=random_tokens(50), **options).json()["choices"]
    assert time.monotonic() - began < STALL_SECONDS  # The replica did not wait for an acknowledgement in vain.
    assert [each["logprobs"] for each in choices] == [choices[0]["logprobs"]] * 16
    assert len(choices[0]["logprobs"]["top_logprobs"]) == 150


def test_a_killed_replica_loses_no_request_and_is_replaced(server):
    def as_tenant():
        return server.post("completions", model="tuned", prompt="hi", temperature=0).json()["choices"]

    tenants = as_tenant()
    before, (victim, survivor) = set(server.by_replica("ingot_steps_total")), replicas_under(server.process)
    assert survive(server, lambda: kill([victim]))[1] == text_of(long_stream(server, 1))

    wait_until(lambda: len(set(server.by_replica("ingot_steps_total")) | before) == 3)
    kill([survivor])  # So only the new one can answer, which has never seen the tenant.
    assert as_tenant() == tenants
    assert "Traceback" not in server.log()


@pytest.mark.parametrize("fault", [hanging, pytest.param(frozen, marks=pytest.mark.slow)])
def test_a_replica_that_hangs_is_replaced_and_its_requests_are_moved(server, fault):
    wait_until(lambda: server.metric("ingot_replicas") == 2)
    before, victim = set(server.by_replica("ingot_steps_total")), replicas_under(server.process)[0]
    with ExitStack() as stack:
        survive(server, lambda: stack.enter_context(fault(victim)))
        with asking(server, "hi") as answers:  # Were the streams over too soon, these would meet the fault.
            wait_until(lambda: victim not in replicas_under(server.process))
    assert len(set(answers)) <= 1
    wait_until(lambda: len(set(server.by_replica("ingot_steps_total")) | before) == 3)


def test_sigterm_lets_replies_end_and_leaves_nothing_behind(server):
    processes, logged = family(server.process), server.log()
    patient = server.chat(stream=True, extra_body={"max_tokens": 200, "ignore_eos": True})
    endless = server.chat(stream=True, n=16, extra_body=ENDLESS)
    server.process.terminate()
    assert ending_of(patient) == "length"
    server.process.send_signal(signal.SIGINT)
    assert ending_of(endless) == (None, "The server is shutting down. Try again once it is back.")
    assert (server.process.wait(60), server.process.stdout.read(), server.log()) == (0, "", logged)
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in processes))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["--store=x"], "as in --replicas 2"),
        ([f"--replicas={cpu.cores() + 1}"], "a core of its own"),
        (["--replicas=2", "--max-replicas=1"], "Raise it"),
        (["--replicas=1", "--device=vulkan://1"], "Leave the number out"),
        (["--replicas=1", "--ray-address=ray://head:10001"], "HOST:PORT"),
        (["--replicas=1", "--device=cuda,vulkan"], "of one backend"),
        (["--replicas=1", "--step-timeout=0.5"], "at least 2 seconds"),
        (["--replicas=1", "--write-config=x"], "needs --store"),
    ],
)
def test_what_cannot_be_deployed_is_refused_before_the_model_is_built(options, advice):
    with pytest.raises(SystemExit, match=advice):
        main(["serve", "nothing", "--port=0", *options])
