"""`ingot serve` with no MODEL."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.conftest import ANSWER, PARROT_TEXT, export
from tests.support.clustering import wait_until
from tests.support.serving import ENDLESS, HI, events_of, serving
from ui.cli import main


def add(build, artifacts, key="0" * 16):
    """Copy a build into a cache, as an export would have made it just now."""
    folder = shutil.copytree(build, artifacts / "builds" / f"{build.name.rpartition('-')[0]}-{key}")
    os.utime(folder / "manifest.json")
    return folder


@pytest.fixture(scope="module")
def builds(roomy, parrot_build, thinker_build):
    return {"roomy": export(roomy), "parrot": parrot_build, "thinker": thinker_build}


@pytest.fixture
def cache(builds, tmp_path):
    for build in builds.values():
        add(build, tmp_path)
    return tmp_path


def names(server):
    """The parrot's folder is numbered."""
    return {each.id.rstrip("0123456789"): each.id for each in server.client.models.list()}


def ask(server, model, **options):
    return server.client.chat.completions.create(model=model, messages=HI, temperature=0, **options)


def loaded(server):
    return sorted(each.model.rstrip("0123456789") for each in server.ollama.ps().models)


def test_models_are_found_loaded_and_unloaded_and_no_request_names_a_path(builds, roomy, tmp_path):
    with serving(None, f"--artifacts={tmp_path}", "--keep-alive=1") as server:
        assert (server.model, names(server)) == ("0 models", {})
        thinker = add(builds["thinker"], tmp_path)
        assert (
            server.http.post("/v1/chat/completions", json={"messages": HI, "temperature": 0}).json()["model"]
            == "thinker"
        )
        add(builds["parrot"], tmp_path)
        assert server.http.post("/v1/chat/completions", json={"messages": HI}).json()["error"]["param"] == "model"
        server.ollama.generate(names(server)["parrot"], keep_alive="1h")
        assert ask(server, thinker.name).choices[0].message.content == ANSWER
        wait_until(lambda: loaded(server) == ["parrot"], seconds=30)
        assert str(thinker) not in "".join(each.path for each in psutil.Process(server.process.pid).memory_maps())
        assert [*{each.labels["model"] for each in server.samples() if each.name == "ingot_steps_total"}] == [
            names(server)["parrot"]
        ]
        assert server.ollama.generate(names(server)["parrot"], keep_alive=0).done_reason == "unload"
        wait_until(lambda: loaded(server) == [], seconds=30)
        server.ollama.generate("thinker", keep_alive=0)
        assert server.log().count("Loaded") == 2

        for name in (roomy, thinker, builds["roomy"], f"../builds/{thinker.name}", "smollm2_135m", "owner/model"):
            with pytest.raises(openai.NotFoundError):
                ask(server, str(name))
        assert len(list((tmp_path / "builds").iterdir())) == 2

        newer = add(builds["thinker"], tmp_path, key="1" * 16)
        assert sorted(each.id[:8] for each in server.client.models.list())[1:] == ["thinker", "thinker-"]
        (newer / "model.vmfb").write_bytes(b"damaged")
        with pytest.raises(openai.InternalServerError, match="could not be loaded") as raised:
            ask(server, "thinker")
        assert (str(tmp_path) in raised.value.message, "model.vmfb" in server.log()) == (False, True)
        assert ask(server, thinker.name).choices[0].message.content == ANSWER


def test_the_least_recently_used_makes_room(cache, builds):
    sizes = [sum(path.stat().st_size for path in each.iterdir()) for each in builds.values()]
    with serving(
        None, f"--artifacts={cache}", "--cache-slots=64", f"--max-memory={2.5 * max(sizes) / 1e9:.9f}"
    ) as server:
        for name, expected in [
            ("parrot", ["parrot"]),
            ("roomy", ["parrot", "roomy"]),
            ("parrot", ["parrot", "roomy"]),
            ("thinker", ["parrot", "thinker"]),
        ]:
            ask(server, names(server)[name], max_tokens=1)
            assert loaded(server) == expected


def test_a_model_is_never_unloaded_in_mid_reply(cache):
    with (
        serving(None, f"--artifacts={cache}", "--max-memory=0.000001", "--keep-alive=0") as server,
        ThreadPoolExecutor() as pool,
    ):
        options = {
            "stream": True,
            "stream_options": {"include_usage": True},
            "extra_body": ENDLESS,
            "logprobs": True,
            "top_logprobs": 20,
        }
        stream = ask(server, "roomy", **options)  # It pauses, since nothing reads it.
        parrots = [pool.submit(ask, server, names(server)["parrot"]) for _ in range(2)]
        time.sleep(1)
        assert (loaded(server), parrots[0].done()) == (["roomy"], False)
        with pytest.raises(openai.APITimeoutError):  # A client that gives up waiting holds up no other.
            ask(server, "thinker", timeout=0.2)
        assert events_of(stream)[-1]["usage"]["completion_tokens"] == 4000
        assert [each.result().choices[0].message.content for each in parrots] == [PARROT_TEXT] * 2
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "thinker" not in server.log()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--alias=a"], "needs a MODEL"),
        (["--replicas=2"], "needs a MODEL"),
        (["--bits=4"], "needs a MODEL"),
        (["a", "--keep-alive=1"], "many models"),
    ],
)
def test_options_of_the_other_kind_of_server_are_refused(options, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["serve", *options])
