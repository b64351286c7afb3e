"""What users stored with the release opens whole today, and gives the tokens that it gave then."""

import json
import sys

import pytest
import yaml

from tests.support import release_session, tiny, tuning
from tests.support.clustering import empty_cluster, free_port
from tests.support.release_session import CASES, CHAT, PROMPT, WITH_EVERYTHING, answer, built, ingot
from tests.support.releases import run_released
from tests.support.serving import Api


@pytest.fixture(scope="module")
def stored(released, tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("stored"), tiny.random_model("llama")
    tiny.save(base, folder / "llama")
    tiny.save(tuning.tuned(base, 1), folder / "tuned")
    tiny.save(tiny.random_model("mixtral"), folder / "mixtral")
    (folder / "text.txt").write_text("\n".join(f"{number} {tiny.CORPUS[number % 3]}" for number in range(300)), "utf-8")
    own_cache = {"INGOT_ARTIFACTS": str(folder / "artifacts")}
    run_released(released, release_session.__file__, released, env=own_cache, cwd=folder)
    return folder


@pytest.fixture
def then(stored, monkeypatch):
    """The release's answers. The test runs in the folder of its files."""
    monkeypatch.chdir(stored)
    return json.loads((stored / "answers.json").read_text())


def test_each_stored_feature_took_effect(then):
    assert len({tuple(then[name]["token_ids"]) for name in ("base", "penalized", "tenant")}) == 3
    assert then["base"]["sparsity"]["overall"] > 0.1
    assert then["experts"]["experts_skipped"] > 0.1


@pytest.mark.parametrize("case", CASES)
def test_a_build_and_its_delta(then, case):
    now = answer("build", *CASES[case])
    assert (now["token_ids"], now["text"]) == (then[case]["token_ids"], then[case]["text"])
    assert now["sparsity"] == then[case]["sparsity"]


def test_the_delta_thresholds_and_draft_head_in_a_new_build(then):
    build = built("./llama", *WITH_EVERYTHING)
    now = {case: answer(build, *options) for case, options in CASES.items()}
    assert {case: now[case]["token_ids"] for case in CASES} == {case: then[case]["token_ids"] for case in CASES}
    assert now["drafted"]["steps"] == then["drafted"]["steps"]  # So the head drafts as it did.


def test_expert_widths_and_pruning(then):
    files = ["--expert-allocation=experts/expert_bits.json", "--calibration=none", "--prune-experts=pruning.json"]
    for build in ("experts", built("./mixtral", *files)):
        now = answer(build, "--temperature=0")
        assert now["token_ids"] == then["experts"]["token_ids"]
        assert now["experts_skipped"] == then["experts"]["experts_skipped"]


def test_a_saved_chat(then, stored):
    assert ingot("chat", *CHAT, "--open=chat.json", typed="Go on.\n/save today.json\n") == then["chat"]
    old, new = (json.loads((stored / name).read_text("utf-8")) for name in ("longer.json", "today.json"))
    assert (new["system"], new["messages"]) == (old["system"], old["messages"])
    assert (old["system"], len(old["messages"])) == ("Be brief.", 6)


@pytest.mark.skipif(sys.platform != "linux", reason="Ray has clusters only on Linux")
def test_a_serve_config(then, stored, tmp_path):
    config, port = yaml.safe_load((stored / "serve.yaml").read_text()), free_port()
    config["http_options"]["port"] = port
    (file := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    api = Api("build", port, "")
    asked = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0, "max_tokens": 24, "ignore_eos": True}
    with empty_cluster(tmp_path) as cluster:
        cluster.start_node("head")
        with cluster.running(file, api, tmp_path / "log"):
            for model, case in [("build", "base"), ("tuned", "tenant")]:
                reply = api.post("chat/completions", **asked, model=model).json()
                assert reply["choices"][0]["message"]["content"] == then[case]["text"]
