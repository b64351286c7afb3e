"""What the commands choose when no device is named. Lavapipe passes for a real GPU, with a stated size."""

import json
from dataclasses import replace

import pytest

from aot.cache import names
from aot.checkpoint import hub
from runtime import IngotError
from runtime.format import builds
from runtime.placement import builds as placing
from runtime.placement import choice, planner
from runtime.system import hardware
from tests.conftest import EXACT, assert_refused, export, need_device
from tests.support.commands import ingot
from ui.chat import devices
from ui.chat.models import ModelPool
from ui.commands import fit


@pytest.fixture
def gpu(monkeypatch):
    """Returns a function that says how many bytes the GPU has free. The builder runs in this process."""
    need_device("vulkan")
    real = replace(hardware.devices("vulkan")[0], name="A GPU", vulkan_type="discrete-gpu")
    free, listed = {"cpu": 2**34}, hardware.devices
    monkeypatch.delenv("INGOT_DEVICE", raising=False)
    monkeypatch.setattr(hardware, "devices", lambda backend: {"vulkan": [real], "cpu": listed("cpu")}.get(backend, []))
    monkeypatch.setattr(planner, "usable_on_gpu", lambda size: size)
    for module in (placing, choice, devices, fit):
        monkeypatch.setattr(module, "free_memory", lambda *_: free)
    run_module = builds.run_module

    def in_this_process(module, options, *more):
        if module != "aot.export":
            return run_module(module, options, *more)
        return 0, str(export(options[1].removeprefix("--model="), *options[2:]))

    monkeypatch.setattr(builds, "run_module", in_this_process)
    names._default_devices.cache_clear()
    yield lambda size: free.update({real.address: size})
    names._default_devices.cache_clear()


def generate(model, *options):
    """The reply, and the line that tells where it ran."""
    result = ingot("generate", model, "Hi", "--max-tokens=8", "--temperature=0", *options)
    assert result.returncode == 0, result.stderr
    return result.stdout, [each for each in result.stderr.splitlines() if each.startswith("Using ") and ", as " in each]


def test_a_device_in_software_is_never_chosen(checkpoint, llama_build):
    if placing.real_gpus():
        pytest.skip("not run: this machine has a GPU")
    assert generate(checkpoint("llama"))[1] == ["Using the CPU, as no GPU is here."]


def test_the_gpu_takes_what_fits(checkpoint, gpu):
    gpu(2**30)
    assert generate(checkpoint("llama"))[1][0].startswith("Using A GPU (vulkan://0), as the weights and a cache of 512")
    expected, remarks = generate(checkpoint("llama"), *EXACT, "--device=cpu")
    assert remarks == []
    gpu(500_000)
    text, (remark,) = generate(checkpoint("llama"), *EXACT)
    assert text == expected
    assert remark.startswith("Using 1 layer on A GPU (vulkan://0) and 1 on the CPU, as ")
    assert generate(checkpoint("llama"), *EXACT, "--device=vulkan,cpu") == (expected, [])
    gpu(1000)
    (remark,) = generate(checkpoint("llama"))[1]
    assert remark.startswith("Using the CPU, as ")
    assert "A GPU (vulkan://0) can spare only" in remark


@pytest.mark.parametrize("fault", ["fails the known answer", "cannot run it (It is busy)"])
def test_a_gpu_must_pass_the_known_answer_unless_it_is_named(checkpoint, gpu, monkeypatch, fault):
    def trial(*_):
        if "busy" in fault:
            raise IngotError("It is busy.")
        return False

    gpu(2**30)
    monkeypatch.setattr(choice, "passes_known_answer", trial)
    assert generate(checkpoint("llama"))[1] == [f"Using the CPU, as A GPU (vulkan://0) {fault}."]
    assert "-vulkan-" in choice.choose_build(str(checkpoint("llama")), "vulkan", {}).folder.name
    monkeypatch.setenv("INGOT_DEVICE", "cpu")
    assert generate(checkpoint("llama"))[1] == ["Using cpu, as INGOT_DEVICE says."]


def test_a_name_keeps_its_build_while_that_fits(checkpoint, llama_build, gpu, request):
    export(checkpoint("llama"), "--backend=vulkan")
    request.getfixturevalue("own_cache")
    gpu(2**30)
    assert ingot("pull", checkpoint("llama"), "--name=chosen").returncode == 0
    assert ingot("pull", checkpoint("llama"), "--name=named", "--device=vulkan").returncode == 0
    assert generate("chosen")[1] == ["Using A GPU (vulkan://0), as chosen was built for that."]
    assert json.loads(ingot("show", "chosen", "--json").stdout)["runs_on"] == "A GPU (vulkan://0)"
    gpu(1000)
    assert generate("chosen")[1][0].startswith("Using the CPU, as the weights")
    assert generate("named")[1] == ["Using A GPU (vulkan://0), as named was built for that."]


def test_a_chat_chooses_for_each_model(checkpoint, gpu):
    gpu(500_000)
    pool = ModelPool(str(checkpoint("llama")), {"quantization": "none", "precision": "f32"}, {})
    lines = []
    engine = pool.load(pool.first, pool.build(pool.first, lambda line: lines.append(line.text)))
    assert (pool.first.device, engine.manifest.placement.layers) == ("auto", [1, 1])
    assert lines[-1].startswith("Using 1 layer on A GPU")


def test_show_tells_where_a_model_would_run_without_its_weights(llama_copy, gpu, monkeypatch):
    (llama_copy / "model.safetensors").unlink()
    for size, fits, device in [(2**30, True, "vulkan://0"), (200_000, True, "vulkan://0,cpu"), (1000, True, "cpu")]:
        gpu(size)
        shown = json.loads(ingot("show", llama_copy, "--json").stdout)
        assert (shown["built"], shown["fits"], shown["device"]) == (False, fits, device)
    fit.free_memory()["cpu"] = 1000
    assert "would be read from the disk" in ingot("show", llama_copy).stdout


def test_show_sizes_a_gguf_file_on_the_hub_without_fetching_it(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "snapshot", lambda *_: tmp_path)
    monkeypatch.setattr(hub, "gguf_files", lambda *_: ["model.Q4_K_M.gguf"])
    monkeypatch.setattr(hub, "size_of", lambda *_: 9 * 10**9)
    monkeypatch.setattr(hub, "fetch", None)
    gpu(5 * 10**9)
    assert "A GPU, with about 53% on the CPU" in ingot("show", "owner/name:Q4_K_M").stdout


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--layers=1,1", "--layers needs the devices"),
        ("--device=cpu,cpu,cpu", "2 devices at most"),
        ("--device=cpu,", "no device ''"),
        ("--device=cpu,cpu --layers=2", "a number for each"),
    ],
)
def test_bad_devices_are_refused(checkpoint, options, advice):
    assert_refused(ingot("generate", checkpoint("llama"), "Hi", *options.split()), advice)
