"""All tests share one artifact cache, so each tiny shape is compiled once."""

import gc
import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch
from huggingface_hub.constants import HF_HOME

from aot import catalog
from aot.export import main
from runtime import Engine, Sampling
from runtime.executor.step import Step
from runtime.placement.builds import real_gpus
from runtime.scheduler.speculation.speculator import Speculator
from runtime.system import hardware
from tests.support import tiny, toolchain, tuning

ROOT = Path(__file__).resolve().parent.parent
LONGEST_FIRST = [
    ROOT / "tests" / folder
    for folder in ("ui/web", "integration", "runtime/cluster", "aot/kernels", "aot/model", "aot/methods")
]
RELEASE = "076ca57750c3c8ed3899bd2ba7602cfe74671749"
EXACT = ("--quantization=none", "--precision=f32")
PLAIN = ("--quantization=int4", "--calibration=none")
GREEDY = Sampling(temperature=0)
INGOT = [sys.executable, "-m", "ui.cli"]
MARKUP = '<img src="x" onerror="document.title=1"><script>document.title=2</script><b>bold</b> ![picture](/y.png)'
PARROT_SCRIPT = ["ab", "c<E", "ND>d", *"🦙鬱".encode(), MARKUP, "\x1b[2J", "\n    x = a < b & *c*"]
PARROT_TEXT = f"abc<END>d🦙鬱{MARKUP}\x1b[2J\n    x = a < b & *c*"
THOUGHT, ANSWER = "Let me <b>see", "Yes!!"

torch.set_num_threads(1)  # The other cores have their own workers, and torch spins while it waits for them.
signal.signal(signal.SIGINT, signal.default_int_handler)  # In a background job, our children would ignore Ctrl-C.
hardware._query = cache(hardware._query)  # Asking Vulkan takes a fifth of a second, and its answer never changes.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from what the tests import, which is a million objects that never die."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Or IREE's bindings report their frozen objects as leaks at exit.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give a worker a file at a time, and start with the folders that have long ones, so that all finish together."""

    def rank(item):
        folder = item.path.parent
        return LONGEST_FIRST.index(folder) if folder in LONGEST_FIRST else len(LONGEST_FIRST)

    for item in items:
        group = "browser" if "browser" in item.fixturenames else item.path.relative_to(ROOT).as_posix()
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=rank)


def shared(path):
    found = ROOT.parent / "shared" / path
    if not found.exists():
        pytest.skip(f"needs ../shared/{path}, which is not part of the repository")
    return found


def export(model, *options):
    """In this process, which has already paid for importing torch."""
    with redirect_stdout(io.StringIO()) as output:
        main(["--model", str(model), "--backend", "cpu", *map(str, options)])
    return Path(output.getvalue().splitlines()[-1])


def export_error(model, *options):
    with pytest.raises(SystemExit, match=r"^error: ") as refusal:
        export(model, *options)
    return str(refusal.value)


def run(command, env=None, **options):
    environment = os.environ | {"PYTHONUTF8": "1"} | (env or {})
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, encoding="utf-8", **options)


def assert_refused(result, advice):
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: ")
    assert result.stderr.count("\n") == 1
    assert advice in result.stderr


def need_device(backend):
    if not hardware.devices(backend):
        pytest.skip(f"not run: this machine has no {backend} device")


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 400, count).tolist()


def generate_ids(engine, prompt, sampling=GREEDY, count=20):
    return engine.generate(prompt, sampling, max_tokens=count, ignore_eos=True).finish().token_ids


@pytest.fixture(scope="session", autouse=True)
def artifacts(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "artifacts"  # Parallel workers share it too.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INGOT_ARTIFACTS", str(folder))
        patch.setenv("HF_HOME", HF_HOME)  # Downloads stay where they are, but receipts must start empty.
        if real_gpus():  # Most tests are of the CPU's results.
            patch.setenv("INGOT_DEVICE", "cpu")
        patch.setenv("INGOT_CHATS", str(folder.with_name("chats")))
        patch.setenv("XDG_CACHE_HOME", str(folder.with_name("user-cache")))
        patch.setenv("XDG_CONFIG_HOME", str(folder.with_name("user-config")))
        patch.setenv("OLLAMA_MODELS", str(folder.with_name("ollama")))
        yield folder


@pytest.fixture
def own_cache(artifacts, tmp_path, monkeypatch):
    """A cache with no builds, which starts with the shared one's modules. Ask for the builds that have those first."""
    (folder := tmp_path / "cache").mkdir()
    for part in ("mlir", "vmfb"):
        shutil.copytree(
            artifacts / part, folder / part, ignore=shutil.ignore_patterns("*.partial-*"), copy_function=os.link
        )
    monkeypatch.setenv("INGOT_ARTIFACTS", str(folder))
    return folder


@pytest.fixture
def user_map(tmp_path, monkeypatch):
    """The path of the user's own model map."""
    monkeypatch.setattr(catalog, "user_map", lambda: tmp_path / "config/ingot/model_map.yaml")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    catalog.user_map().parent.mkdir(parents=True)
    return catalog.user_map()


@pytest.fixture(scope="session", autouse=True)
def lean_toolchain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toolchain")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (toolchain.lean_compiler(folder) | toolchain.quiet_lavapipe(folder)).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with the release's packages."""
    command = ["git", "-C", ROOT, "archive", RELEASE, "aot", "runtime", "ui", "model_map.yaml"]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip(f"needs git, and the release's commit {RELEASE[:7]} in this clone's history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture
def chats(tmp_path, monkeypatch):
    """The folder of saved chats."""
    monkeypatch.setenv("INGOT_CHATS", str(tmp_path / "chats"))
    return tmp_path / "chats"


@pytest.fixture
def calls(monkeypatch):
    """How many tokens each call of the step read. Nothing is drafted, as that would follow the timings."""
    monkeypatch.setattr(Speculator, "propose", lambda *_: {})
    sizes, call = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda step, batch: sizes.append(len(batch.metadata)) or call(step, batch))
    return sizes


@pytest.fixture
def pretend_gpus(monkeypatch):
    """Makes every GPU driver report devices that IREE describes with these texts."""
    record = {"name": "A GPU", "path": "", "device_id": 1}
    return lambda *details: monkeypatch.setattr(hardware, "_query", lambda _: [(record, each) for each in details])


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return cache(lambda name: tiny.save(tiny.random_model(name), tmp_path_factory.mktemp(name)))


@pytest.fixture
def llama_copy(checkpoint, tmp_path):
    """A checkpoint that the test may change."""
    return shutil.copytree(checkpoint("llama"), tmp_path / "copy")


@pytest.fixture(scope="session")
def llama_build(checkpoint):
    Engine(folder := export(checkpoint("llama")))  # Checks the known answer, so that tests can count their own steps.
    return folder


@pytest.fixture(scope="session")
def one_layer(tmp_path_factory):
    """transformers' model, and its checkpoint."""
    model = tiny.random_model("llama", num_hidden_layers=1)
    return model, tiny.save(model, tmp_path_factory.mktemp("one_layer"))


@pytest.fixture(scope="session")
def one_layer_build(one_layer):
    Engine(folder := export(one_layer[1], *EXACT))
    return folder


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """A checkpoint with room for long prompts."""
    model = tiny.random_model("llama", max_position_embeddings=4096)
    return tiny.save(model, tmp_path_factory.mktemp("roomy") / "roomy")


@pytest.fixture(scope="session")
def parrot(tmp_path_factory):
    return tiny.save_parrot(tmp_path_factory.mktemp("parrot"), PARROT_SCRIPT)


@pytest.fixture(scope="session")
def parrot_build(parrot):
    return export(parrot)


@pytest.fixture(scope="session")
def thinker_build(tmp_path_factory):
    """A parrot that thinks THOUGHT, and then answers ANSWER."""
    script = ["<think>", "Let", " me <b>", "see", "</think>", "\n\n", "Yes", "!!"]
    return export(
        tiny.save_parrot(tmp_path_factory.mktemp("thinker") / "thinker", script, template=tiny.THINKING_TEMPLATE)
    )


@pytest.fixture(scope="session")
def parrots(parrot, tmp_path_factory):
    """Deltas of the parrot. Their tokenizers give the same ids to other words."""
    folder, scripts = (
        tmp_path_factory.mktemp("parrots"),
        {"short": ["Yes", "!"], "long": ["Well", "<i>", ", if", " I must"]},
    )
    for name, script in scripts.items():
        tuning.create(parrot, tiny.save_parrot(folder / f"{name}.tuned", script), folder / name, "--steps=0")
    return {name: folder / name for name in scripts}
