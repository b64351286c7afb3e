"""What reaches a node: builds from a store, and a config's settings. No test here starts Ray."""

import json
import shutil
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from aot.targets import CPU_TARGETS
from runtime import Engine, IngotError
from runtime.cluster import nodes, upkeep
from runtime.cluster.placement import fetch_best, reserved_devices
from runtime.cluster.settings import ClusterSettings
from runtime.cluster.store import fetch, in_place, publish, store_url
from runtime.format.manifest import MANIFEST_FILE, Manifest
from runtime.system import cpu
from runtime.system.digests import digest_files
from tests.conftest import ROOT, generate_ids
from ui.cli import main
from ui.commands import replicas

FOREIGN = "x86-64" if cpu.machine() == "aarch64" else "aarch64"


@pytest.fixture(autouse=True)
def node_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "node"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def stored(llama_build, tmp_path):
    """The build in a shared folder, and its folder there."""
    return publish(llama_build, MANIFEST_FILE, store_url(f"{tmp_path}/a [störe]")), *tmp_path.glob("a*/*")


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir() if each.name[0] != "."}


def test_a_node_runs_its_own_copy_and_mends_it(stored, llama_build):
    folder = fetch(stored[0], MANIFEST_FILE)
    assert contents(folder) == contents(stored[1]) == contents(llama_build)
    (folder / "model.vmfb").write_bytes(b"damaged")
    assert contents(fetch(stored[0], MANIFEST_FILE)) == contents(llama_build)
    shutil.rmtree(stored[1])
    assert generate_ids(Engine(fetch(stored[0], MANIFEST_FILE)), [5, 6]) == generate_ids(Engine(llama_build), [5, 6])


def test_stores_that_are_no_folder(stored, llama_build):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=stored[1])) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        folder = fetch(stored[0].model_copy(update={"url": f"http://127.0.0.1:{web.server_port}"}), MANIFEST_FILE)
        web.shutdown()
    assert contents(folder) == contents(llama_build)
    shutil.rmtree(folder)
    assert contents(fetch(publish(llama_build, MANIFEST_FILE, "memory://bucket"), MANIFEST_FILE)) == contents(
        llama_build
    )
    fsspec.filesystem("memory").rm("/bucket", recursive=True)


@pytest.mark.parametrize("name", [MANIFEST_FILE, "model.vmfb", "weights.irpa"])
@pytest.mark.parametrize("change", [lambda data: data[:-1] + b"?", lambda data: data[:-1], lambda data: data * 2, None])
def test_a_file_that_changed_in_the_store_never_reaches_a_node(stored, tmp_path, name, change):
    file = stored[1] / name
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(IngotError, match=f"{name} is not the file" if change else "no such file"):
        fetch(stored[0], MANIFEST_FILE)
    assert not list(tmp_path.glob(f"node/ingot/fetched/*/{name}*"))  # Nor does a partial copy.


def test_publishing_again_completes_a_copy_that_was_cut_short(stored, llama_build):
    (stored[1] / "weights.irpa").write_bytes(b"half")
    assert publish(llama_build, MANIFEST_FILE, store_url(str(stored[1].parent))) == stored[0]
    assert contents(stored[1]) == contents(llama_build)


def deltas(folder, count):
    """Folders that stand for deltas, of 1,000 bytes each."""
    for number in range(count):
        (each := folder / f"delta{number}").mkdir()
        (each / "data").write_bytes(bytes([number]) * 1000)
        (each / "index").write_text(json.dumps({"files": digest_files(each)}))
        yield each


@pytest.mark.parametrize("scheme", ["file://{}/a [störe]", "memory://{}"])
def test_the_store_keeps_only_what_a_server_or_a_config_needs(tmp_path, monkeypatch, scheme):
    def left():
        return [at for at, each in enumerate(stored) if files.exists(f"{each.url}/data")]

    store, folders = scheme.format(tmp_path), list(deltas(tmp_path, 5))
    files = fsspec.url_to_fs(store)[0]
    stored = [publish(each, "index", store, for_good=each is folders[0]) for each in folders]
    files.rm_file(f"{stored[1].url}/{upkeep._OWN_LEASE}")  # As the release leaves a folder.
    publish(folders[1], "index", store)
    urls = [each.url for each in stored]
    with monkeypatch.context() as another_server:
        another_server.setattr(upkeep, "_OWN_LEASE", upkeep._LEASE + "other")
        publish(folders[2], "index", store)
    upkeep.prune_store(store, needed=urls[4:], released=urls[:4])
    assert left() == [0, 1, 2, 4]
    later = time.time() + upkeep.UNUSED_SECONDS + 5
    monkeypatch.setattr(time, "time", lambda: later)
    upkeep.prune_store(store, needed=urls[4:], released=[])
    upkeep.prune_store(store, needed=[], released=[])
    assert left() == [0, 1, 4]
    assert not files.exists(urls[2])


def test_a_node_keeps_the_copies_in_use_and_a_few_recent_ones(tmp_path, monkeypatch):
    stored = [publish(each, "index", store_url(f"{tmp_path}/store")) for each in deltas(tmp_path, 5)]
    monkeypatch.setattr(upkeep, "MAX_UNUSED_BYTES", 2500)
    with ExitStack() as hold:
        copies = [fetch(stored[0], "index", hold=hold)]
        for each in stored[1:]:
            copies.append(fetch(each, "index"))
            time.sleep(0.02)  # Files' times are coarse.
        assert [each.exists() for each in copies] == [True, False, True, True, True]
        monkeypatch.setattr(upkeep, "UNUSED_SECONDS", 0)
        fetch(stored[4], "index")
        assert [each.exists() for each in copies] == [True, False, False, False, True]


def test_a_listed_file_stays_in_its_folder(tmp_path):
    (tmp_path / MANIFEST_FILE).write_text(json.dumps({"files": {"../x": {"size": 0, "sha256": ""}}}))
    stored = in_place(tmp_path, MANIFEST_FILE).model_copy(update={"url": tmp_path.as_uri()})
    with pytest.raises(IngotError, match="not in its folder"):
        fetch(stored, MANIFEST_FILE)


@pytest.mark.parametrize(
    ("url", "advice"), [("nowhere://x", "not known"), ("ftp://me:secret@x", "secret"), ("s3://x?sig=1", "secret")]
)
def test_a_store_that_cannot_be_used(url, advice):
    with pytest.raises(IngotError, match=advice):
        store_url(url)


def test_a_node_takes_the_best_build_that_it_can_run(llama_build, tmp_path):
    def offered(name):
        """Only its manifest is that target's."""
        folder, target = shutil.copytree(llama_build, tmp_path / name), CPU_TARGETS[name]
        fields = {"target": name, "machine": target.machine, "cpu_features": list(target.features)}
        replace(Manifest.load(folder), **fields).save(folder)
        return publish(folder, MANIFEST_FILE, store_url(f"{tmp_path}/store"))

    builds, here = {name: offered(name) for name in reversed(CPU_TARGETS)}, "cpu"
    assert Manifest.load(fetch_best(list(builds.values()), here)).target == Manifest.load(llama_build).target
    assert len(list(tmp_path.glob("node/ingot/fetched/*/weights.irpa"))) == 1
    with pytest.raises(IngotError, match=f"offered: {FOREIGN}"):
        fetch_best([builds[FOREIGN]], here)


def written(model, folder, *options):
    """The application of a config, as Serve reads it."""
    main(["serve", str(model), "--threads=3", f"--store={folder}", f"--write-config={folder}/serve.yaml", *options])
    return ServeDeploySchema.model_validate(yaml.safe_load((folder / "serve.yaml").read_text())).applications[0]


def test_a_config_holds_the_commands_options(llama_build, tmp_path):
    application = written(llama_build, tmp_path, "--replicas=2", "--max-replicas=5", "--window=64")
    bounds, settings = application.deployments[0].autoscaling_config, ClusterSettings.read(application.args)
    assert (bounds["min_replicas"], bounds["max_replicas"], settings.threads, settings.window) == (2, 5, 3, 64)
    assert contents(fetch(*settings.builds, MANIFEST_FILE)) == contents(llama_build)
    for change, advice in [({"format_version": 2}, "Upgrade"), ({"threads": 0}, "args.threads"), ({"x": 1}, "args.x")]:
        with pytest.raises(IngotError, match=advice):
            ClusterSettings.read(application.args | change)


@pytest.mark.slow
def test_a_config_has_a_build_for_each_target(checkpoint, tmp_path):
    application = written(checkpoint("llama"), tmp_path, "--replicas=1", "--target=aarch64, x86-64")
    folders = [fetch(each, MANIFEST_FILE) for each in ClusterSettings.read(application.args).builds]
    assert [Manifest.load(each).target for each in folders] == ["aarch64", "x86-64"]


def test_the_manuals_rayservice_holds_a_config_that_serve_and_ingot_accept():
    service = yaml.safe_load((ROOT / "docs/rayservice.yaml").read_text())
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(service["spec"]["serveConfigV2"])).applications
    (workers,) = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    assert ClusterSettings.read(application.args).threads == int(workers["rayStartParams"]["num-cpus"])


def node(cores=1, gpus=0, target="x86-64"):
    return nodes.Node(
        "", cores, gpus, CPU_TARGETS[target].machine, frozenset(CPU_TARGETS[target].features), frozenset(), True
    )


def test_each_kind_of_node_gets_its_own_target():
    assert [replicas.best_target(node(target=each)) for each in CPU_TARGETS] == list(CPU_TARGETS)


def test_cores_are_shared_out_in_whole_replicas():
    two = [node(16, 2), node(6, 1)]
    assert [nodes.threads_per_replica(two, "cpu", count, None) for count in (1, 2, 3, 4, 22, 23)] == [16, 8, 6, 5, 1, 1]
    assert (nodes.threads_per_replica(two, "cpu", 2, 4), nodes.threads_per_replica(two, "cuda", 3, None)) == (4, 1)
    assert (nodes.replica_capacity(two, "cpu", 4), nodes.replica_capacity(two, "cuda", 1)) == (5, 3)


def test_a_split_replica_takes_several_of_a_nodes_gpus(pretend_gpus):
    two = [node(16, 4), node(6, 1)]
    assert [nodes.replica_capacity(two, each, 1) for each in ("cuda,cuda", "cuda,cpu")] == [2, 5]
    assert [nodes.threads_per_replica(two, each, 2, None) for each in ("cuda,cuda", "cuda,cuda,cpu")] == [1, 8]
    assert nodes.threads_per_replica(two, "cuda", 5, None, cpu_experts=True) == 4
    pretend_gpus(*["type: discrete-gpu"] * 4)
    assert reserved_devices("vulkan,vulkan,cpu", [3, 1]) == "vulkan://3,vulkan://1,cpu"
    assert reserved_devices("cuda,cuda", ["2", "3"]) == "cuda,cuda"
