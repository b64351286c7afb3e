"""Files that once made a reader crash, hang, fill the memory or give a wrong result. Each is read under the caps."""

import io
import pickle
import zipfile

import pytest
import torch

from aot.methods.delta import adapter
from runtime.format.layout import EMBEDDING, HEAD
from tests.fuzz.test_deltas import ADAPTERS, DOWN, LISTS, ORIGINALS, OWN, WRAPPED, signed_tensors
from tests.fuzz.test_imports import DENSE, FLOATS, GGUFS, HEADS, MCMOE, PACKED
from tests.fuzz.test_settings import ALLOCATIONS, CHATS, MAPS, MODELS, THRESHOLDS, YAML_ODD, manifest_reader
from tests.support.fuzzing import GONE, ODD, raw, torch_saved
from ui.cli import main

DEEP_KEY = b"\x80\x02}K\x01" + b"\x85" * 500_000 + b"K\x01s."  # A dict whose key is a tuple in a tuple in a tuple...
WIDE_KEY = b"\x80\x02}K\x01" + b"q\x00h\x00\x86" * 60 + b"K\x01s."  # And one that holds each twice.
FILLING = b"\x80\x02c__builtin__\nbytearray\nJ\x00\x00\x00\x30\x85R."
VAST, LONG = torch.zeros(()).expand(2**18, 2**18), ODD["long text"]
EXPERT, LORA = "model.layers.0.block_sparse_moe.experts.0.w1", f"base_model.model.{DOWN}.lora_A.weight"
GGUF_TENSORS, GGUF_FIELDS = ("model.gguf", "tensors"), ("model.gguf", "fields")
OUTER = {"base_model.model.lm_head.lora_A.weight": torch.ones(1, 2**15)}
OUTER["base_model.model.lm_head.lora_B.weight"] = torch.ones(2**15, 1)


def zipped(held, pickled=None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(torch_saved(held))) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, pickled if pickled and name.endswith("data.pkl") else old.read(name), compression)
    return file.getvalue()


class InAStorage:
    def __reduce__(self):
        return torch.storage._load_from_bytes, (WIDE_KEY,)


FINDINGS = {
    "aliases": (MAPS, ("map.yaml", "one", "stop_token"), YAML_ODD["aliases"], "aliases repeat"),
    "merges": (MAPS, ("map.yaml", "one"), YAML_ODD["merges"], "aliases repeat"),
    "deep yaml": (MAPS, ("map.yaml",), ODD["900 deep"], "not valid YAML"),
    "no such date": (MAPS, ("map.yaml", "one", "draft"), raw("2001-13-45"), "not valid YAML"),
    "long number": (MAPS, ("map.yaml", "one", "draft"), YAML_ODD["hex"], "too long a number"),
    "null in a flag": (MAPS, ("map.yaml", "one", "compile_flags"), "\0", "null character"),
    "no such user": (MAPS, ("map.yaml", "one", "draft"), "~nobody0/x", "There is no draft"),
    "layers": (MODELS, ("config.json", "num_hidden_layers"), 2**20, "from 1 to 1024"),
    "width": (MODELS, ("config.json", "intermediate_size"), 1e38, "from 1 to 1048576"),
    "beyond floats": (MODELS, ("config.json", "rope_theta"), 10**400, "rope_theta"),
    "fast turns": (MODELS, ("config.json", "rope_theta"), 1e-29, "nearly 0"),
    "long value": (MODELS, ("config.json", "model_type"), LONG, "Use a model of one of these"),
    "large json": (MODELS, ("config.json",), lambda: b" " * 32_000_001, "larger than 32 MB"),
    "deep json": (THRESHOLDS, ("calibrated_thresholds.json",), ODD["900 deep"], "nested too deeply"),
    "long version": (CHATS, ("chat.json", "format_version"), LONG, "Upgrade Ingot"),
    "long field": (LISTS, ("supported_models.json", "owner/tuned", LONG), "", "Give text"),
    "deep key": (ALLOCATIONS, ("bits.pkl",), DEEP_KEY, "nested too deeply"),
    "wide key": (ALLOCATIONS, ("bits.pkl",), WIDE_KEY, "nested too deeply"),
    "key in a storage": (ALLOCATIONS, ("bits.pkl",), pickle.dumps(InAStorage()), "nested too deeply"),
    "repeated number": (ALLOCATIONS, ("bits.pkl", 0), torch.ones(()).expand(10**7), "not a list of numbers"),
    "key in torch's zip": (ORIGINALS, ("diff.pt",), zipped({}, WIDE_KEY), "damaged"),
    "key in torch's old format": (FLOATS, ("part.bin",), DEEP_KEY, "damaged"),
    "bytearray": (ORIGINALS, ("diff.pt",), zipped({}, FILLING), "damaged"),
    "compressed": (FLOATS, ("part.bin",), zipped(DENSE, compression=zipfile.ZIP_DEFLATED), "damaged"),
    "zip header": (FLOATS, ("part.bin",), b"\0\0\0\0".join(torch_saved(DENSE).rsplit(b"PK\3\4", 4)), "damaged"),
    "vast tensor": (ORIGINALS, ("diff.pt", f"{DOWN}.coeff"), VAST, "plain tensors"),
    "sparse tensor": (FLOATS, ("part.bin", HEAD), DENSE[HEAD].to_sparse(), "plain tensors"),
    "meta tensor": (MCMOE, ("qmodel.pt", "lm_head", "weight"), DENSE[HEAD].to("meta"), "more than MC-MoE saves"),
    "number as a name": (HEADS, ("pytorch_model.bin", 5), DENSE[HEAD], "plain tensors"),
    "tensor as a flag": (MCMOE, ("qmodel.pt", EXPERT, "meta", "quant_zero"), DENSE[HEAD], "do not fit"),
    "long shard": (FLOATS, ("pytorch_model.bin.index.json", "weight_map", HEAD), LONG, "not beside it"),
    "half a character": (FLOATS, ("pytorch_model.bin.index.json", "weight_map", "\ud800"), "part.bin", "lacks"),
    "true as a token": (PACKED, ("config.json", "eos_token_id"), True, "eos_token_id"),
    "overlap": (GGUFS, (*GGUF_TENSORS, "output.weight", 2), 0, "out of place"),
    "no vocabulary": (GGUFS, (*GGUF_FIELDS, "tokenizer.ggml.tokens"), GONE, "has no tokens"),
    "no rows": (GGUFS, (*GGUF_TENSORS, "blk.0.attn_q.weight", 0), [32, 0], "has the shape"),
    "one axis": (GGUFS, (*GGUF_TENSORS, "blk.0.attn_q.weight", 0), [32], "has the shape"),
    "no tokens": (
        ORIGINALS,
        ("diff.pt",),
        signed_tensors() | dict.fromkeys([EMBEDDING, HEAD], torch.ones(0, 32)),
        "no tokens",
    ),
    "tokenizer": (OWN, ("tokenizer.json",), b"{", "tokenizer.json"),
    "null as a token": (OWN, ("delta.json", "text", "special_tokens", "bos_token"), None, "wrong type"),
    "alpha": (ADAPTERS, ("adapter_config.json", "alpha_pattern", "down_proj"), 10**400, "lora_alpha"),
    "pattern": (ADAPTERS, ("adapter_config.json", "alpha_pattern", "((.*)*)*!"), 1, "too long to match"),
    "integers": (ADAPTERS, ("adapter_model.safetensors", LORA), WRAPPED[LORA].int(), "plain tensor of floats"),
    "vast product": (ADAPTERS, ("adapter_model.safetensors",), WRAPPED | OUTER, "lacks its weights"),
}


@pytest.mark.parametrize("name", FINDINGS)
def test_it_is_refused(name, monkeypatch):
    monkeypatch.setattr(adapter, "_PATTERN_SECONDS", 0.05 if name == "pattern" else 5)
    reader, place, value, said = FINDINGS[name]
    assert said in reader.outcome(place, value() if callable(value) else value)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (("quantization",), []),
        (("bits_per_weight",), 10**400),
        (("files", "model.vmfb", "sha256"), GONE),
        (("files", LONG), {"size": 1, "sha256": ""}),
        (("cpu_features",), ["\ud800"]),
    ],
    ids=["label", "number", "digest", "name", "feature"],
)
def test_a_manifest_with_a_fitting_checksum_is_refused(tmp_path, place, value):
    assert "damaged" in manifest_reader(tmp_path).outcome(("manifest.json", *place), value, number=1)


def test_a_long_token_is_read_in_time():
    tokens = ["<unk>", "<s>", "</s>", "a", "b", "ab", "a" * 2**20]
    assert GGUFS.outcome((*GGUF_FIELDS, "tokenizer.ggml.tokens"), tokens) == "read"


@pytest.mark.parametrize("option", ["--calibration", "--thresholds", "--delta-dir", "--supported-models"])
def test_a_path_in_the_home_of_nobody(checkpoint, option):
    with pytest.raises(SystemExit, match="~nobody-at-all"):
        main(["serve", str(checkpoint("llama")), "--port=0", f"{option}=~nobody-at-all/x"])
