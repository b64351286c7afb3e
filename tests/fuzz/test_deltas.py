"""Fuzzes the readers of deltas: our own, BitDelta's `diff.pt` and `supported_models.json`, and LoRA adapters."""

import os
import re
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

from aot.architectures.registry import parse_spec
from aot.checkpoint.source_model import embedding_sample
from aot.methods.delta.importing import tied_to_named_folder, write_foreign
from runtime.engine.tenant_tokenizer import load_tenant_tokenizer
from runtime.executor.delta_packing import records
from runtime.format.delta import Delta, DeltaMetadata
from runtime.format.delta_check import check_fit
from runtime.format.delta_source import _check_origin, locate
from runtime.format.layout import EMBEDDING, FINAL_NORM, HEAD, Field
from runtime.format.manifest import Base, TextSettings
from runtime.system.digests import digest_files
from tests.fuzz.test_imports import CONFIG, DENSE
from tests.support import tiny
from tests.support.fuzzing import Reader, loaded
from ui.commands.deltas import read_supported_models

SETTINGS = parse_spec(CONFIG, "base").to_config()
BASE = Base("base", SETTINGS, "abc", embedding_sample(DENSE[EMBEDDING], SETTINGS["vocab_size"]))
TEXT = TextSettings(tiny.TEMPLATE, {"bos_token": "a"}, [2], None)
TOKENIZER = Tokenizer(models.BPE({letter: number for number, letter in enumerate("abcdefghijklmnop")}, []))
DOWN = "model.layers.0.mlp.down_proj"


def signed_tensors():
    torch.manual_seed(0)
    tensors = {name: DENSE[name] for name in (EMBEDDING, HEAD, FINAL_NORM)}
    for name, (rows, inputs) in BASE.spec.projection_shapes.items():
        tensors[f"{name}.mask"] = torch.randint(-(2**31), 2**31, (inputs // 32, rows)).int()
        tensors[f"{name}.coeff"] = torch.rand(())
    return tensors


def added(folder):
    """As a tenant is. Gives what its kernels would read."""
    delta = Delta.open(folder)
    size = check_fit(delta, BASE)
    spoken = load_tenant_tokenizer(
        "it", delta, size, SimpleNamespace(tokenizer=TOKENIZER, settings=TEXT, vocab_size=16)
    )
    return [each for (each,) in records(delta, BASE, "int8")], spoken.text


def check_arrays(arrays, tensors):
    """The kernels' arrays for the last projection add what the tensors do to its weights."""
    assert all(np.isfinite(each).all() for record in arrays for each in record.values())
    record, ours, expected = arrays[4], np.zeros((32, 64)), np.zeros((32, 64))
    if Field.SIGNS in record:
        bits = np.unpackbits(record[Field.SIGNS].transpose(0, 3, 1, 2).reshape(32, -1), axis=1, bitorder="little")
        ours += (2.0 * bits - 1) * record[Field.SIGN_SCALES][:, None]
    if Field.RANK in record:
        ours += (np.hstack(record[Field.DOWN]).astype(float) @ np.hstack(record[Field.UP])).T
    own = {name[len(DOWN) + 1 :]: each.detach().double() for name, each in tensors.items() if name.startswith(DOWN)}
    if "mask" in own:
        bits = (own["mask"].T.long()[..., None] >> torch.arange(32) & 1).flatten(1)
        expected += ((2 * bits - 1) * own["coeff"].view(-1, 1)).numpy()
    if "A" in own:
        expected += (own["A"] @ own["B"]).T.numpy()
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5 * np.abs(expected).max() + 1e-30)


def read_own(folder):
    """The digests are made to fit, or no damage to the other files would get past them."""
    if (path := folder / "delta.json").exists():
        data = path.read_bytes()
        encoding = "utf-16-le" if data.startswith(b"\xff\xfe") else "utf-8"
        for name, digest in digest_files(folder).items():
            for field, value in [("size", digest["size"]), ("sha256", f'"{digest["sha256"]}"')]:
                data = data.replace(f'"{field} of {name}"'.encode(encoding), str(value).encode(encoding))
        path.write_bytes(data)
    return added(locate(folder).parent)


def check_own(folder, result):
    check_arrays(result[0], load_file(folder / "delta.safetensors"))
    stated, text = loaded(folder / "delta.json"), result[1]
    assert stated.get("system_prompt") in (None, text.system_prompt)
    assert all(type(each) is int for each in text.stop_tokens)
    assert all(type(each) is str for each in text.special_tokens.values())


OWN_FILES = {
    "delta.safetensors": signed_tensors() | {f"{DOWN}.A": torch.rand(64, 3), f"{DOWN}.B": torch.rand(3, 32)},
    "tokenizer.json": TOKENIZER.to_str().encode(),
}
DESCRIPTION = asdict(DeltaMetadata("base", "abc", SETTINGS, TEXT, "vicuna_v1.1", "Be brief.")) | {"format_version": 1}
DESCRIPTION["files"] = {name: {field: f"{field} of {name}" for field in ("size", "sha256")} for name in OWN_FILES}
OWN = Reader(read_own, check_own, OWN_FILES | {"delta.json": DESCRIPTION})


def test_our_deltas():
    OWN.fuzz(150)


def read_foreign(folder):
    (draft := folder.with_name("draft")).mkdir()
    tied_to_named_folder(write_foreign(file := locate(folder), draft, lambda: BASE.spec), file).save(draft)
    _check_origin(
        Delta.open(draft), file, SimpleNamespace(model="owner/base", base=None, revision="0", random_weights=False)
    )
    return added(draft)[0]


def check_original(folder, arrays):
    check_arrays(arrays, torch.load(folder / "diff.pt", weights_only=True))


ORIGINALS = Reader(read_foreign, check_original, {"diff.pt": signed_tensors()})


def test_bitdelta_files():
    ORIGINALS.fuzz(100)


def check_adapter(folder, arrays):
    config, path = loaded(folder / "adapter_config.json"), next(folder.glob("adapter_model.*"))
    held, tensors = torch.load(path, weights_only=True) if path.suffix == ".bin" else load_file(path), {}
    if (down := held.get(f"base_model.model.{DOWN}.lora_A.weight")) is not None:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = [value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", DOWN)]
        scale = [*own, config.get("lora_alpha", 8)][0] / len(down) ** (0.5 if config.get("use_rslora") else 1)
        up = held[f"base_model.model.{DOWN}.lora_B.weight"]
        assert not any(each.is_complex() for each in (down, up))
        tensors = {f"{DOWN}.A": down.T, f"{DOWN}.B": up.T.double() * scale}
    check_arrays(arrays, tensors)


ADAPTER = dict(peft_type="LORA", r=2, lora_alpha=4, use_rslora=False, use_dora=False, init_lora_weights=True)
ADAPTER |= dict(base_model_name_or_path="owner/base", alpha_pattern={"down_proj": 6})
PAIRS = {f"{DOWN}.lora_A.weight": torch.rand(2, 64), f"{DOWN}.lora_B.weight": torch.rand(32, 2)}
TABLE = {"lm_head.lora_A.weight": torch.rand(2, 32), "lm_head.lora_B.weight": torch.rand(16, 2)}
TABLE["lm_head.base_layer.weight"] = DENSE[HEAD]
WRAPPED = {f"base_model.model.{name}": each for name, each in (PAIRS | TABLE).items()}
ADAPTERS = Reader(
    read_foreign,
    check_adapter,
    *({"adapter_config.json": ADAPTER, f"adapter_model.{kind}": WRAPPED} for kind in ("safetensors", "bin")),
)


def test_lora_adapters():
    ADAPTERS.fuzz(120)


def read_list(folder):
    sources = read_supported_models(folder / "supported_models.json")
    return sources, [locate(each.path) for each in sources.values()]


def check_list(folder, result):
    (sources, files), stated = result, loaded(folder / "supported_models.json")
    assert list(sources) == list(stated)
    for source, file, entry in zip(sources.values(), files, stated.values(), strict=True):
        assert (source.conv_template, source.system_prompt) == (entry.get("conv_template"), entry.get("system_prompt"))
        assert os.path.realpath(folder / entry["path"]) in map(os.path.realpath, (file, file.parent))


LISTED = {"owner/tuned": {"path": "diff.pt", "conv_template": "vicuna_v1.1", "system_prompt": "Hi"}}
LISTS = Reader(read_list, check_list, {"supported_models.json": LISTED, "diff.pt": b""})


def test_lists_of_deltas():
    LISTS.fuzz(100)
