"""Plans for published shapes on devices of stated sizes. No device is opened."""

import json
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aot.architectures.registry import parse_spec
from aot.build.parts import shape_of
from benchmarks.published import PUBLISHED
from benchmarks.shapes import SHAPES
from runtime.format.manifest import Manifest, TextSettings
from runtime.format.records import restore
from runtime.format.split import Placement, Shard, Split
from runtime.placement.footprint import Footprint
from runtime.placement.planner import Planner
from runtime.scheduler.cache_sizes import DeviceMemory
from runtime.scheduler.limits import Limits
from runtime.system.hardware import Hardware
from tests.conftest import export

GB = 10**9
CPU = Hardware("cpu", 0, "x86_64")
CONFIGS = PUBLISHED | {"7b": SHAPES["7b"] | {"model_type": "llama", "max_position_embeddings": 4096}}
NAMES = ["7b", "gemma3_4b", "qwen3.5_4b", "qwen3_30b_a3b"]


def gpus(count):
    return [Hardware("cuda", index, "A GPU") for index in range(count)]


@pytest.fixture(scope="module")
def footprint_of(tmp_path_factory):
    @cache
    def measure(name):
        (folder := tmp_path_factory.mktemp("shape")).joinpath("config.json").write_text(json.dumps(CONFIGS[name]))
        return restore(Footprint, json.loads(str(export(folder, "--footprint=estimated"))))

    return measure


def planner_for(footprint, *gigabytes, tokens=None):
    free = {each.address: int(size * GB) for each, size in zip(gpus(len(gigabytes)), gigabytes, strict=True)}
    return Planner(footprint, free | {"cpu": 64 * GB}, tokens)


def best(footprint, *gigabytes, **options):
    plan = planner_for(footprint, *gigabytes).best(gpus(len(gigabytes)), CPU, **options)
    return plan and (",".join(each.address for each in plan.devices), plan.placement.layers, plan.placement.cpu_experts)


@pytest.mark.parametrize("options", [(), ("--quantization=none", "--kv-cache=int8")])
def test_a_footprint_is_the_builds_own(checkpoint, options):
    found = restore(Footprint, json.loads(str(export(checkpoint("llama"), "--footprint=exact", *options))))
    if not options:
        assert found.weights == Manifest.load(export(checkpoint("llama"))).weight_bytes
    assert [each.token for each in found.layers] == [80 if options else 128] * 2


def test_a_model_takes_the_fewest_gpus_that_hold_it(footprint_of):
    model = footprint_of("7b")
    assert best(model, 8) == ("cuda://0", [32], 0)
    assert best(model, 4, 24) == ("cuda://1", [32], 0)
    assert best(model, 4.2, 4.2) == ("cuda://0,cuda://1", [16, 16], 0)
    assert best(model, 0.3) is None


def test_the_cpu_takes_what_is_left(footprint_of):
    model = footprint_of("7b")
    assert best(model, 4) == ("cuda://0,cpu", [17, 15], 0)
    assert best(model, 2, 3, 0.1) == ("cuda://1,cuda://0,cpu", [12, 8, 12], 0)
    assert planner_for(model, 4, tokens=512).best(gpus(1), CPU).placement.layers == [25, 7]


def test_a_mixture_gives_up_experts_before_layers(footprint_of):
    model = footprint_of("qwen3_30b_a3b")
    moved = [best(model, size)[2] for size in (24, 16, 12, 8, 4)]
    assert moved[0] == 0 < moved[1] < moved[2] < moved[3] < moved[4] <= 48
    assert best(model, 8)[:2] == ("cuda://0", [48])
    assert best(model, 24, cpu_experts=48) == ("cuda://0", [48], 48)
    assert best(model, 1.5)[::2] == ("cuda://0,cpu", 48)


def test_each_device_that_is_named_gets_a_range(footprint_of):
    model = footprint_of("7b")
    assert planner_for(model, 80).split([*gpus(1), CPU]).placement.layers == [31, 1]
    assert planner_for(model, 0.1).split([*gpus(1), CPU]).placement.layers == [1, 31]
    assert planner_for(model).split([CPU, CPU]).placement.layers == [16, 16]
    assert planner_for(model, 24, 8).split(gpus(2)).placement.layers == [25, 7]
    assert planner_for(replace(model, last_start=10), 80).split([*gpus(1), CPU]).placement.layers == [10, 22]


def manifest_for(name, footprint, placement: Placement):
    """What a build of this plan would say of its sizes."""
    spec, shards = parse_spec(CONFIGS[name], name), []
    stateful, moved = [*spec.cached_layers, *spec.delta_nets], spec.moe_layers[: placement.cpu_experts]
    owners = [
        shard for shard, count in zip(placement.range_shards, placement.layers, strict=True) for _ in range(count)
    ]
    for index, backend in enumerate(placement.of_shards(placement.backends, "cpu")):
        own = [(at, each) for at, each in enumerate(footprint.layers) if owners[at] == index]
        size = sum(each.weights + each.experts * (at not in moved) for at, each in own)
        size += footprint.head * (index == owners[-1]) + footprint.embedding * (index == placement.draft_shard)
        caches = [at for at, layer in enumerate(stateful) if owners[layer] == index]
        shards.append(Shard(backend, "", None, [], [], "", {"all": size}, caches))
    about = name, None, False, "int4", "f16", shards[0].backend, "", None, [], {}, [], footprint.context
    text, split = TextSettings(None, {}, [], None), Split(placement, shards, [], 0)
    return Manifest(*about, shape_of(spec, spec.sliding_window), text, {}, {}, split=split)


@settings(max_examples=60)
@given(st.sampled_from(NAMES), st.lists(st.floats(0.5, 26), min_size=1, max_size=3))
def test_an_engine_gets_the_cache_that_the_plan_kept_room_for(footprint_of, name, gigabytes):
    planner = planner_for(footprint := footprint_of(name), *gigabytes)
    if plan := planner.best(gpus(len(gigabytes)), CPU):
        manifest, devices = manifest_for(name, footprint, plan.placement), plan.placement.of_shards(plan.devices, CPU)
        limits = Limits(manifest, None, "auto", [DeviceMemory(planner.free[each.address]) for each in devices])
        assert limits.window >= planner.tokens
        for at, each in enumerate(devices):
            assert manifest.shard_bytes(at) + limits.shard_bytes[at] <= planner.free[each.address]
