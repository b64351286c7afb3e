"""Fuzzes the readers of manifests, model maps, configs, thresholds, the experts' files and saved chats."""

import json
import math
import pickle
from contextlib import suppress
from dataclasses import asdict

import pytest
import torch
import transformers
import yaml
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from aot.architectures.registry import parse_spec, read_spec
from aot.cache import keys, upkeep
from aot.catalog import MODEL_MAP, find_draft, read_map
from aot.methods.experts.allocation import layer_budget
from aot.methods.experts.files import STATISTICS_FILES, read_widths
from aot.methods.experts.pruning import PruningFile
from aot.methods.sparse.thresholds import ThresholdsFile, pruned_inputs
from aot.model.decoder import Model
from runtime.format.manifest import Base, DraftInfo, Manifest, Shape, TextSettings, _checksum
from runtime.format.sparsity import Skipping, Thresholds
from runtime.system.cpu import lacks, machine
from runtime.system.digests import digest_files
from tests.support import tiny
from tests.support.fuzzing import Reader, loaded, raw
from ui.chat import saved
from ui.terminal.inventory import print_builds

SIZES = dict(num_hidden_layers=2, vocab_size=400, max_position_embeddings=512, rms_norm_eps=1e-5, rope_theta=1e4)
CONFIGS = {name: SIZES | each for name, each in tiny.CONFIGS.items()}
MIXTRAL = parse_spec(CONFIGS["mixtral"] | {"num_local_experts": 4}, "mixtral")


def manifest_reader(folder):
    """As `ingot cache list` and then an Engine go through one. The second example's checksum is made to fit."""
    shape = Shape(2, 2, 16, 400, 8, 64)
    (folder / "model.vmfb").write_bytes(b"code")
    Manifest(
        *("a/b", "0123", False, "mixed", "f16", "cpu", "generic", machine(), [], {"iree": "3"}, ["vmfb/0"], 512, shape),
        *(TextSettings(tiny.TEMPLATE, {"bos_token": "<s>"}, [2], "Hi"), digest_files(folder), {"norm.weight": 256}, 2),
        *(Base("b", {"vocab_size": 400}, "ab", [0.5]), DraftInfo("head", None, shape, {"fc.weight": 64})),
        *(Thresholds({"up": 128}, {"up": 96}), "auto", 4.5, 4.49, "GGUF", {"lm_head": "int8"}),
        skipping=Skipping(4, 4),
    ).save(folder)
    original, fields = Manifest.load(folder), loaded(folder / "manifest.json")

    def read(given):
        with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            if (own := loaded(given / "manifest.json"))["checksum"] == "to fit" and own.pop("checksum"):
                (given / "manifest.json").write_text(json.dumps(own | {"checksum": _checksum(own)}))
        (build := given.parent / "builds" / f"b-{keys.key()}").parent.mkdir()
        build.symlink_to(given)
        print_builds(given.parent), print_builds(given.parent, as_json=True)
        manifest = Manifest.load(given)
        " ".join(lacks(manifest.machine, manifest.cpu_features)).encode()
        manifest.verify(given)
        return manifest

    def check(given, manifest):
        stated = loaded(given / "manifest.json")
        assert manifest == original or stated["checksum"] != fields["checksum"]
        assert [each.state for each in upkeep.builds(given.parent)] == ["outdated"]
        for name in stated.keys() - {"format_version"}:
            assert json.dumps(asdict(manifest)[name], sort_keys=True) == json.dumps(stated[name], sort_keys=True)

    files = [{"manifest.json": fields | own, "model.vmfb": b"code"} for own in ({}, {"checksum": "to fit"})]
    return Reader(read, check, *files)


def test_manifests(tmp_path):
    manifest_reader(tmp_path).fuzz(150)


def bomb(first, repeat):
    """Nine times as large at each of 12 levels."""
    levels = (f"&a{at + 1} {repeat % ', '.join([f'*a{at}'] * 9)}" for at in range(12))
    return raw(f"[&a0 {first}, {', '.join(levels)}]")


YAML_ODD = {"aliases": bomb("[x]", "[%s]"), "merges": bomb("{x: 1}", "{<<: [%s]}"), "hex": raw("0x" + "f" * 5000)}
YAML_ODD |= {each: raw(each) for each in ("&a [*a]", "&a {<<: *a}", "*none", "2001-13-45", "2001-01-01", "0x_", "1:2")}
YAML_ODD |= {each: raw(f"!!{each} x") for each in ("int", "float", "bool", "timestamp", "binary", "set", "omap")}


def read_rows(folder):
    rows = read_map(folder / "map.yaml")
    return rows, [find_draft("auto", each) for each in rows.values() if each.draft]


def check_map(folder, result):
    stated = {str(name): each for name, each in (yaml.safe_load((folder / "map.yaml").read_bytes()) or {}).items()}
    assert list(result[0]) == list(stated)
    for name, row in result[0].items():
        for field, value in asdict(row).items():
            assert value in (stated[name].get(field), [stated[name].get(field)]) or (
                not value and not stated[name].get(field)
            )
        assert all(type(each) is int for each in row.stop_token)
        assert 0 < (row.max_tokens or 1) < 2**31
        assert b"\0" not in " ".join([row.hf_model_name, *row.compile_flags, row.calibration or ""]).encode()


ROW = dict(
    hf_model_name="a/b", compile_flags=["--x"], stop_token=[2, 3], max_tokens=64, system_prompt="Hi\n", draft="a/c"
)
MAPS = Reader(
    read_rows,
    check_map,
    {"map.yaml": {"one": ROW, "two": {"hf_model_name": "/b", "stop_token": 2, "calibration": "auto"}}},
    {"map.yaml": MODEL_MAP.read_bytes()},
    odd=YAML_ODD,
)


def test_model_maps():
    MAPS.fuzz(100)


def read_model(folder):
    config = read_spec(folder)
    with torch.device("meta"):
        return config, Model(config, "int4", "f16", "").sizes


def check_model(folder, result):
    config, stated = result[0].to_config(), loaded(folder / "config.json")
    assert all(0 < each < 1e9 for each in config["rope_frequencies"])
    assert all(0 < each < 2**63 for each in result[1].values())
    sizes = [name for name in config if name.endswith(("_size", "_heads", "_layers", "_eps", "_embeddings"))]
    assert all(stated.get(name) in (None, config[name]) for name in sizes)
    try:
        theirs = transformers.AutoConfig.for_model(**stated)
        frequencies = LlamaRotaryEmbedding(theirs).inv_freq.tolist()
    except Exception:  # It is stricter about some types.
        return
    assert config["rope_frequencies"] == pytest.approx(frequencies, rel=1e-4, abs=1e-30)
    assert all(getattr(theirs, name) in (None, config[name]) for name in [*sizes, "tie_word_embeddings"])


LLAMA_3 = dict(rope_type="llama3", factor=8, low_freq_factor=1, high_freq_factor=4, original_max_position_embeddings=64)
MODELS = Reader(
    read_model,
    check_model,
    {"config.json": CONFIGS["llama"] | {"rope_scaling": LLAMA_3, "architectures": ["LlamaForCausalLM"]}},
    {"config.json": CONFIGS["mixtral"] | {"num_local_experts": 2, "quantization_config": {"quant_method": "awq"}}},
    {"config.json": CONFIGS["mistral"] | {"rope_scaling": {"type": "linear", "factor": 2.0}, "hidden_act": "silu"}},
    {"config.json": CONFIGS["qwen2"] | {"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}},
    {"config.json": CONFIGS["smollm3"] | {"no_rope_layers": [1, 0, 1, 0]}},
)


def test_configs():
    MODELS.fuzz(120)


def read_thresholds(folder):
    (file := ThresholdsFile.read(folder)).check(MIXTRAL, "it")
    return file, file.by_linear(MIXTRAL), pruned_inputs(file.rules, MIXTRAL)


def check_thresholds(folder, result):
    stated = loaded(folder / "calibrated_thresholds.json")
    stated.pop("format_version", None)
    assert result[0].rules == {name: (float(each["mode"]), float(each["threshold"])) for name, each in stated.items()}
    placed = [each for rules in result[1].values() for each in rules if each.threshold != -1]
    assert sorted(placed) == sorted(result[0].rules.values())
    assert torch.tensor(placed).isfinite().all()
    assert all(math.copysign(1, each.threshold) == 1 for each in placed)


PRUNED = ["model.layers.0.self_attn.q_proj", "model.layers.1.block_sparse_moe.experts.0.w2"]
RULES = {name: dict(module_name=name, mode=-0.1, threshold=0.25, hook_type="pre_hook") for name in PRUNED}
THRESHOLDS = Reader(read_thresholds, check_thresholds, {"calibrated_thresholds.json": RULES})


def test_thresholds():
    THRESHOLDS.fuzz(120)


def read_pruning(folder):
    (file := PruningFile.read(folder)).check(MIXTRAL, "it")
    return file


def check_pruning(folder, file):
    stated = loaded(folder / "expert_pruning.json")
    assert file.rules == [(each["ratio"], float(each.get("magnitude", 1e30))) for each in stated["layers"]]
    assert [0 <= ratio <= 1 and 0 <= magnitude <= 1e30 for ratio, magnitude in file.rules] == [True] * 2
    assert 0 <= file.protected_tokens == stated.get("protected_tokens", 4) < 2**31


LAYERS = {"format_version": 1, "protected_tokens": 4, "layers": [{"ratio": 0.4, "magnitude": 20.5}, {"ratio": 0}]}
PRUNING = Reader(read_pruning, check_pruning, {"expert_pruning.json": LAYERS})


def test_expert_pruning():
    PRUNING.fuzz(120)


def read_allocation(folder):
    if len(paths := list(folder.iterdir())) == 1:
        return read_widths(paths[0], MIXTRAL, None)
    return [*(read_widths(folder, MIXTRAL, layer_budget(2, 4, rule)) for rule in ("error", "mcmoe"))][-1]


class OnlyData(pickle.Unpickler):
    def find_class(self, module, name):
        raise LookupError(name)


def check_allocation(folder, widths):
    assert [[type(each) is int and 1 <= each <= 6 for each in layer] for layer in widths] == [[True] * 4] * 2
    if (folder / "bits.json").exists():
        assert widths == loaded(folder / "bits.json")["bits"]
    elif (folder / "bits.pkl").exists():
        with (folder / "bits.pkl").open("rb") as file:
            stated = OnlyData(file).load()
        assert widths == [[stated[layer][expert] for expert in range(4)] for layer in range(2)]
    else:
        assert all(sum(each) <= 8 and {2, 3} <= set(each) for each in widths)


COUNTS = {layer: torch.arange(4.0) + layer for layer in range(2)}
LOSSES = {layer: {at: {bits: (at + 1) / bits for bits in (1, 2, 3)} for at in range(4)} for layer in range(2)}
ALLOCATIONS = Reader(
    read_allocation,
    check_allocation,
    {"bits.pkl": {layer: dict(enumerate([1, 2, 3, 2.0])) for layer in range(2)}},
    {"bits.json": {"format_version": 1, "bits": [[1, 2, 3, 2], [4, 4, 2, 2]]}},
    dict(zip(STATISTICS_FILES, [COUNTS, COUNTS, LOSSES], strict=True)),
)


def test_expert_allocations():
    ALLOCATIONS.fuzz(150)


def check_chat(folder, chat):
    stated, said = loaded(folder / "chat.json"), [text for turn in chat.turns for text in turn]
    assert (chat.system, chat.model) == (stated.get("system"), stated.get("model"))
    assert said == [each["content"] for each in stated["messages"]] + [""] * (len(stated["messages"]) % 2)
    assert saved.read(saved.write(chat, folder / "chat.json")) == chat


CHAT = json.loads(saved.SavedChat("Be brief.", [("Hi\r\n", "é🦙"), ("And?", "")], "a/b").to_json())
CHATS = Reader(lambda folder: saved.read(folder / "chat.json"), check_chat, {"chat.json": CHAT})


def test_saved_chats():
    CHATS.fuzz(120)
