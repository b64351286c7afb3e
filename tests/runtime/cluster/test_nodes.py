"""Ray nodes that were started separately, with `ingot serve --ray-address` and with a Serve config."""

import sys
from contextlib import contextmanager

import pytest
import yaml

from runtime import Engine
from runtime.system import cpu
from tests.conftest import EXACT, GREEDY, INGOT, PARROT_TEXT, assert_refused, export, need_device, run
from tests.support.clustering import (
    asking,
    empty_cluster,
    family,
    free_port,
    kill,
    survive,
    wait_until,
)
from tests.support.serving import ENDLESS, HI, Api, serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray has clusters only on Linux")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with empty_cluster(tmp_path_factory.mktemp("nodes")) as cluster:
        cluster.start_node("head", INGOT_API_KEY="open-sesame")
        cluster.start_node("worker")
        yield cluster


def test_two_nodes_serve_one_endpoint_and_survive_the_workers_death(cluster, roomy, tmp_path):
    options = ["--replicas=2", f"--ray-address={cluster.address}", f"--store={tmp_path}"]
    with serving(roomy, *options, env=cluster.env) as server:
        weights = (export(roomy) / "weights.irpa").read_bytes()
        assert [each.read_bytes() == weights for each in cluster.folder.glob("*/ingot/fetched/*/*.irpa")] == [True] * 2
        expected = server.complete("hi", temperature=0, max_tokens=48).choices[0].text
        survive(server, lambda: kill(family(cluster.nodes[1])))
        assert server.metric("ingot_replicas") == 1

        cluster.start_node("replacement")
        wait_until(lambda: server.metric("ingot_replicas") == 2)
        with asking(server, "hi") as answers:
            wait_until(lambda: all(server.by_replica("ingot_generated_tokens_total").values()))
        assert set(answers) == {expected}
    assert server.process.returncode == 0


@contextmanager
def configured(cluster, model, folder, *options):
    """Ray's own `serve run` reads the file. It has the schema that KubeRay sends."""
    file, port = folder / "serve.yaml", free_port()
    command = [*INGOT, "serve", model, f"--store={folder}/store", f"--write-config={file}", f"--port={port}", *options]
    assert (result := run([*command, "--threads=1"], env={"INGOT_API_KEY": "open-sesame"})).returncode == 0, (
        result.stderr
    )
    assert "open-sesame" not in file.read_text()
    api = Api(str(model), port, "open-sesame")

    # Both nodes would listen on one port.
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | {"proxy_location": "HeadOnly"}))
    with cluster.running(file, api, folder / "log"):
        yield api


@pytest.mark.slow
def test_a_written_config_serves_with_the_heads_key(cluster, parrot, parrots, tmp_path):
    options = ["--replicas=1", "--tenants=4", f"--delta=short={parrots['short']}"]
    with configured(cluster, parrot, tmp_path, *options) as api:
        pieces = [each.choices[0].delta.content or "" for each in api.chat(temperature=0, stream=True)]
        assert "".join(pieces) == PARROT_TEXT
        answer = api.client.chat.completions.create(model="short", messages=HI, temperature=0)
        assert answer.choices[0].message.content == "Yes!"
        assert api.http.get("/v1/models", headers={"Authorization": "Bearer open"}).status_code == 401


@pytest.mark.slow
def test_a_config_scales_within_its_bounds_and_notices_lost_clients(cluster, roomy, tmp_path):
    with configured(cluster, roomy, tmp_path, "--replicas=1", "--max-replicas=2") as api:
        assert api.metric("ingot_replicas") == 1
        with asking(api, "hi", clients=40) as answers:
            wait_until(lambda: api.metric("ingot_replicas") == 2, 180)
        assert len(set(answers)) == 1
        with api.open(prompt="hi", n=64, **ENDLESS):
            api.wait_for_replies(64)
        api.wait_for(replies_running=0, replies_waiting=0, requests_dropped_total=1)


@pytest.mark.slow
def test_a_build_that_no_node_can_run_is_refused(cluster, parrot):
    other = "x86-64" if cpu.machine() == "aarch64" else "aarch64"
    command = [*INGOT, "serve", export(parrot, f"--target={other}"), "--port=0", "--replicas=1"]
    assert_refused(run([*command, f"--ray-address={cluster.address}"], env=cluster.env), f"offered: {other}")


@pytest.mark.slow
def test_a_replica_may_be_split(checkpoint):
    need_device("vulkan")
    with serving(checkpoint("llama"), "--replicas=1", "--device=vulkan,cpu", *EXACT) as server:
        text = server.complete("hi", temperature=0, max_tokens=8).choices[0].text
    assert text == Engine(export(checkpoint("llama"), *EXACT)).generate("hi", GREEDY, max_tokens=8).finish().text
