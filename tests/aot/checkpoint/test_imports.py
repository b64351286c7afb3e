"""GGUF files against transformers' reading of them, and GPTQ and AWQ checkpoints against the weights they stand for."""

import math
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from aot.architectures.registry import read_spec
from aot.catalog import Row
from aot.checkpoint.gptq_awq import GptqAwqCheckpoint
from aot.checkpoint.source import CheckpointSource
from aot.checkpoint.tokenizer import read_text_settings, read_tokenizer
from aot.model import archive
from aot.model.decoder import Model
from aot.model.imported_formats import keeping_plan
from aot.model.weights import sources, write_weights
from aot.quant.formats import dequantize
from aot.quant.matrices import join_rows
from aot.quant.parts import views
from runtime import Engine, IngotError
from runtime.format.manifest import Manifest
from tests.conftest import EXACT, GREEDY, PARROT_TEXT, export, export_error, need_device, random_tokens
from tests.support import tiny, tuning
from tests.support.marks import with_slow
from tests.support.packing import save_gguf, save_packed
from tests.support.pruning import pruned_logits, save_thresholds

WIDE = dict(hidden_size=256, intermediate_size=256, num_hidden_layers=1)  # A K type's block has 256 weights.
TOKENS = random_tokens(12)


def read_by_transformers(path):
    options = dict(gguf_file=path.name, dtype=torch.float32)
    return transformers.AutoModelForCausalLM.from_pretrained(path.parent, **options)


def gguf_file(folder, kind_of, name="llama", changes=None, **options):
    model = tiny.random_model(name, **changes or {})
    return save_gguf(model, tiny.byte_level_tokenizer(), folder / "model.gguf", kind_of, **options)


def imported(path, reference, folder):
    """For each Linear: its format, and the largest error of what the weight file holds, as a share of the weights."""
    source, found = CheckpointSource.open(str(path)), {}
    config, checkpoint, expected = read_spec(source.folder), source.checkpoint(), reference.state_dict()
    plan = keeping_plan(Model(config, "mixed", "f16", ""), checkpoint, keeps_all=True, has_tenants=False)
    write_weights(model := Model(config, "mixed", "f16", "", plan=plan), checkpoint, folder / "weights.irpa")
    model.load_state_dict(archive.Mapped(folder / "weights.irpa").read(dict(model.named_buffers())))
    for name, linear in model.matrices.items():
        matrix = join_rows([expected[part] for part in sources(name, config, checkpoint)], linear.gated)
        matrix = matrix if linear.order is None else matrix[:, linear.order]
        parts = views(linear.weight, linear.scales, linear.parts, linear.blocks[1])
        error = torch.cat([dequantize(*each) for each in parts])[: len(matrix)] - matrix
        found[name] = linear.storage.fmt, float(error.abs().max() / matrix.abs().max())
    return found


def assert_near(actual, expected, most):
    assert np.linalg.norm(actual - np.asarray(expected)) < most * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("kind", "fmt", "most"),
    [
        ("Q4_0", "int4_even", 0),
        ("Q4_1", "int4_offset32", 0),
        ("Q5_0", "int5", 0),
        ("Q5_1", "int5_offset32", 0),
        ("Q8_0", "int8", 0),
        ("IQ4_NL", "int4_wide", 0),
        ("IQ4_XS", "int4_wide", 2**-11),  # Only the scales are rounded, to f16.
        *((f"Q{bits}_K", f"int{bits}_k", 0) for bits in (2, 3, 4, 5, 6)),
    ],
)
def test_gguf_codes(tmp_path, kind, fmt, most):
    path = gguf_file(tmp_path, lambda _: kind, changes=WIDE)
    formats, errors = zip(*imported(path, read_by_transformers(path), tmp_path).values(), strict=True)
    assert set(formats) == {fmt}
    assert max(errors) <= most


@pytest.mark.parametrize(
    ("method", "bits", "size", "is_reordered", "fmt"),
    [
        ("gptq", 2, 64, False, "int2_zero64"),
        ("gptq", 3, 128, True, "int3_zero128"),
        ("gptq", 4, 32, True, "int4_zero32"),
        ("gptq", 8, -1, False, "int8_zero128"),
        ("gptq_v2", 4, 96, False, "int4_zero32"),  # The last group is short.
        ("awq", 4, 128, False, "int4_zero128"),
        ("awq", 4, 16, False, "int8"),
    ],
)
def test_gptq_and_awq_codes(tmp_path, method, bits, size, is_reordered, fmt):
    reference = save_packed(tiny.random_model("llama", **WIDE), tmp_path, method, bits, size, is_reordered)
    found = [each for name, each in imported(tmp_path, reference, tmp_path).items() if name.startswith("layers")]
    assert {each for each, _ in found} == {fmt}
    assert max(error for _, error in found) <= (0.005 if fmt == "int8" else 0)


@pytest.mark.parametrize(("method", "word", "row"), [("gptq", 0x76543210, 0), ("awq", 0x75316420, 1)])
def test_the_order_within_a_word(checkpoint, tmp_path, method, word, row):
    """These are the words that AutoGPTQ and AutoAWQ make of the codes 0 to 7: along the inputs, and along the rows."""
    words = torch.full((32, 1) if method == "awq" else (4, 8), word, dtype=torch.int32)
    parts = {"a.qweight": words, "a.qzeros": torch.zeros(1, 1).int(), "a.scales": torch.ones(1, 8).half()}
    save_file(parts, path := tmp_path / "model.safetensors")
    matrix = GptqAwqCheckpoint({path: []}, read_spec(checkpoint("llama")), {"quant_method": method}).read(
        "a.weight", 8, 32
    )
    assert (matrix[:, 0] if row else matrix[0, :8] + 1).tolist() == list(range(8))


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "mixtral"])
def test_an_unquantized_file_is_its_checkpoint(checkpoint, tmp_path, name):
    source, original = (
        CheckpointSource.open(str(gguf_file(tmp_path, lambda _: "F32", name))),
        CheckpointSource.open(str(checkpoint(name))),
    )
    ours, theirs = (read_spec(each.folder).to_config() for each in (source, original))
    assert ours == theirs | {"rms_norm_eps": pytest.approx(theirs["rms_norm_eps"])}
    assert source.quantized_as is None
    ours, theirs = source.checkpoint(), original.checkpoint()
    assert sorted(ours) == sorted(theirs)
    assert all(torch.equal(ours.read_raw(each), theirs.read_raw(each)) for each in theirs)


def test_llama_3s_frequencies(tmp_path):
    divisors = np.linspace(1, 8, 8, dtype=np.float32)
    path = gguf_file(tmp_path, lambda _: "BF16", edit=lambda writer: writer.add_tensor("rope_freqs.weight", divisors))
    source = CheckpointSource.open(str(path))
    assert read_spec(source.folder).rope_tables[0].inv_freq == pytest.approx(10000 ** -(np.arange(8) / 8) / divisors)
    expected = tiny.random_model("llama").lm_head.weight.bfloat16()
    assert torch.equal(source.checkpoint().read_raw("lm_head.weight"), expected)


@pytest.mark.parametrize(
    ("original", "rule"), [(tiny.byte_level_tokenizer, "gpt-2"), (tiny.sentencepiece_tokenizer, None)]
)
def test_the_tokenizer_is_the_originals(tmp_path, original, rule):
    path = save_gguf(tiny.random_model("llama"), theirs := original(), tmp_path / "a.gguf", lambda _: "F16", rule=rule)
    ours = read_tokenizer(CheckpointSource.open(str(path)).folder)

    @given(st.lists(st.sampled_from([" ", "a", "bc", "é", "\n", "</s>", "🦙", "The quick", "12", "."])).map("".join))
    def check(text):
        assert (ids := ours.encode(text).ids) == theirs.encode(text).ids
        assert ours.decode(ids, False) == theirs.decode(ids, False)

    check()


def test_the_sampling_settings_that_a_file_recommends(tmp_path):
    def edit(writer):
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_k(20)
        writer.add_sampling_top_p(0.95)
        writer.add_sampling_min_p(0.05)
        writer.add_sampling_penalty_repeat(1.1)

    def sampling(edit, **row):
        folder = CheckpointSource.open(str(gguf_file(tmp_path, lambda _: "F16", edit=edit))).folder
        return read_text_settings(folder, read_tokenizer(folder), Row("it", sampling=row)).sampling

    stated = dict(temperature=0.6, top_k=20, top_p=0.95, min_p=0.05, repetition_penalty=1.1)
    assert sampling(edit) == stated
    assert sampling(edit, temperature=0.2) == stated | {"temperature": 0.2}
    assert sampling(None) == {}


MIX = {"attn_q": "Q4_1", "attn_k": "Q4_1", "attn_v": "Q8_0", "attn_output": "IQ4_NL", "output": "Q8_0"}


def mix(name):
    return MIX.get(name.split(".")[-2], "Q4_0")


@pytest.mark.parametrize(
    "name", with_slow(["cpu:host", "vulkan:portable", "cuda:portable", "vulkan:host", "cuda:host"], "vulkan:host")
)
def test_a_file_of_several_types_runs(tmp_path, name, capsys):
    """Only the portable kernels do not round activations."""
    backend, target = name.split(":")
    need_device(backend)
    path = gguf_file(tmp_path, mix, changes={"num_hidden_layers": 1})
    expected, engine = (
        tiny.logits(read_by_transformers(path), TOKENS),
        Engine(export(path, "--backend", backend, "--target", target)),
    )
    assert_near(engine.logits(TOKENS), expected, 0.002 if target == "portable" else 0.03)
    assert "Q4_1, 7% of the weights: codes kept in int4_offset32, 5 bits a weight for the file's 5." in (
        capsys.readouterr().err
    )
    assert (engine.manifest.quantization, engine.manifest.imported) == ("mixed", "GGUF")
    assert engine.manifest.formats["embed_tokens"] == "int4_even"
    assert engine.manifest.formats["layers.0.qkv_proj"] == "int4_offset32 int4_offset32 int8"


def k_mix(narrow, wide):
    """As llama.cpp mixes them: the head, V and down are wider."""
    return lambda name: wide if name.split(".")[-2] in ("output", "attn_v", "ffn_down", "ffn_down_exps") else narrow


@pytest.mark.parametrize(
    ("name", "narrow", "wide", "most"),
    [
        ("llama", "Q4_K", "Q6_K", 1.05),
        ("llama", "Q5_K", "Q6_K", 1.05),
        ("llama", "Q2_K", "Q3_K", 1.06),
        ("mixtral", "Q4_K", "Q6_K", 1.05),
    ],
)
def test_a_file_of_k_types_keeps_its_size_and_its_weights(tmp_path, name, narrow, wide, most):
    kinds = k_mix(narrow, wide)
    path = gguf_file(tmp_path, lambda each: "F32" if "gate_inp" in each else kinds(each), name, WIDE)
    source = CheckpointSource.open(str(path))
    spec = read_spec(source.folder)
    plan = keeping_plan(Model(spec, "mixed", "f16", ""), source.checkpoint(), keeps_all=True, has_tenants=False)
    ours = sum(Model(spec, "mixed", "f16", "", plan=plan).sizes.values())
    assert ours <= most * sum(each.n_bytes for each in gguf.GGUFReader(path).tensors)
    if name == "llama":
        assert {error for _, error in imported(path, read_by_transformers(path), tmp_path).values()} == {0}


def test_a_file_of_k_types_runs_with_a_tenant_and_thresholds(tmp_path, capsys):
    """Panels cannot hold sub-blocks of 16, so there alone Q6_K is rounded again."""
    path = gguf_file(tmp_path, k_mix("Q4_K", "Q6_K"), changes=WIDE)
    file = save_thresholds(
        tmp_path / "thresholds.json", {"mlp.down_proj": (0, 0.1), "mlp.up_proj": (0, 0.2)}, layers=[0]
    )
    engine, base = Engine(export(path, "--tenants=1", "--thresholds", file)), read_by_transformers(path)
    assert engine.manifest.formats["layers.0.qkv_proj"] == "int4_k int4_k int6_k"
    assert engine.manifest.formats["layers.0.down_proj"] == "int8"
    assert "codes kept in int4_offset32" in capsys.readouterr().err
    assert_near(engine.logits(TOKENS), tiny.logits(base, TOKENS), 0.05)
    assert_near(engine.logits(TOKENS, generated=8), pruned_logits(base, file, TOKENS, 4)[0], 0.06)


def test_without_quantization_a_file_is_its_floats(tmp_path):
    path = gguf_file(tmp_path, mix, changes={"num_hidden_layers": 1, "rms_norm_eps": 1e-6})
    actual = Engine(export(path, *EXACT)).logits(TOKENS)
    np.testing.assert_allclose(actual, tiny.logits(read_by_transformers(path), TOKENS), rtol=0, atol=1e-4)


def test_a_split_file_is_rounded_on_request_and_chats(parrot, tmp_path, capsys):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(parrot), read_tokenizer(parrot)
    save_gguf(model, tokenizer, tmp_path / "parrot.gguf", lambda _: "Q8_0", split_max_tensors=11)
    first, second = sorted(tmp_path.iterdir())
    engine = Engine(export(first, "--quantization=int4"))
    assert engine.chat([{"role": "user", "content": "Hi"}], GREEDY).finish().text == PARROT_TEXT
    assert "rounded to int4, 4.5 bits a weight for the file's 8.5, which adds an error of" in capsys.readouterr().err
    assert "Give the one named" in export_error(second)
    second.unlink()
    assert f"{second} is missing" in export_error(first)


def test_reordered_codes_with_a_tenant_and_thresholds(tmp_path):
    base = save_packed(tiny.random_model("llama", num_hidden_layers=1), tmp_path / "base", "gptq", 3, 32, True)
    finetune = tuning.compressed(base, whole := tuning.tuned(base, 1))
    delta = tuning.save_delta(tmp_path / "base", whole, tmp_path / "delta")
    file = save_thresholds(tmp_path / "thresholds.json", {"mlp.down_proj": (0.05, 0.1)}, layers=[0])
    engine = Engine(export(tmp_path / "base", "--tenants=1", "--thresholds", file), deltas={"tuned": delta})
    assert engine.manifest.formats["layers.0.qkv_proj"] == "int3_zero32"
    assert_near(engine.logits(TOKENS), tiny.logits(base, TOKENS), 0.04)
    assert_near(
        engine.logits(TOKENS, generated=8, tenant="tuned"), pruned_logits(base, file, TOKENS, 4, finetune)[0], 0.05
    )


def test_the_default_keeps_codes_that_int4_would_round(tmp_path, monkeypatch):
    monkeypatch.setattr("aot.build.pipeline.trace", lambda _, path, __: path.touch())
    monkeypatch.setattr("aot.build.parts.compile_module", lambda _, path, __: path.touch())
    save_packed(tiny.random_model("llama"), folder := tmp_path / "model", "gptq", 8, 32)
    cache = ("--artifacts", tmp_path / "cache")
    rounded, kept = export(folder, "--quantization=int4", *cache), export(folder, *cache)
    assert Manifest.load(rounded).formats == {}
    assert set(Manifest.load(kept).formats.values()) == {"int8_zero32"}
    assert export(folder, *cache) == kept


@pytest.mark.parametrize(
    ("edit", "advice"),
    [
        (lambda writer: writer.add_expert_count(600), "num_local_experts is 600"),
        (lambda writer: writer.add_tokenizer_pre("novel"), "by the rule 'novel'"),
        (lambda writer: writer.add_tokenizer_model("bert"), "tokenizer of type 'bert'"),
        (lambda writer: writer.add_string("general.architecture", "mamba"), "the architecture 'mamba'"),
        (lambda writer: writer.add_string("llama.block_count", "two"), "its llama.block_count cannot be read"),
        (lambda writer: writer.add_float32("llama.rope.global.freq_base", 1e6), "in Ollama's own layout"),
        (lambda writer: writer.add_tensor("v.post_layernorm.weight", np.ones(4, "f")), "in Ollama's own layout"),
        (lambda writer: writer.add_token_merges(["no such"]), "tokenizer in"),
        (lambda writer: writer.add_feed_forward_length(96), "calls for f32, f16 or bf16 [96, 64]"),
        (lambda writer: writer.add_block_count(1), "model.layers.1."),
    ],
)
def test_refused_files(tmp_path, edit, advice):
    assert advice in export_error(gguf_file(tmp_path, lambda _: "Q4_0", edit=edit))


def test_a_damaged_header_is_refused_or_harmless(tmp_path):
    whole = (path := gguf_file(tmp_path, lambda _: "Q4_0")).read_bytes()

    @settings(max_examples=60)
    @given(st.integers(4, 900), st.sampled_from([b"\xff" * 4, b"\x00", b"\x09", b"\x80"]))
    def check(at, patch):
        path.write_bytes(whole[:at] + patch + whole[at + len(patch) :])
        try:
            assert read_spec(CheckpointSource.open(str(path)).folder).vocab_size == 400
        except IngotError as error:
            assert "\n" not in str(error)  # noqa: PT017

    check()
    path.write_bytes(whole[:-100])
    assert "cut short" in export_error(path)
    assert "There is no file" in export_error(tmp_path / "absent.gguf")


def test_refused_checkpoints(tmp_path):
    save_packed(tiny.random_model("llama"), folder := tmp_path / "whole", "gptq", 4, 32)
    name, tensors = "model.layers.1.mlp.down_proj", load_file(folder / "model.safetensors")
    for part, wrong, advice in [
        ("g_idx", torch.full((160,), 5).int(), "do not fit one another"),
        ("qzeros", torch.zeros(5, 7).int(), "do not fit one another"),
        ("scales", torch.full((5, 64), math.inf), "not finite"),
        ("bias", torch.ones(64), "no place for"),
    ]:
        copy = shutil.copytree(folder, tmp_path / part)
        save_file(tensors | {f"{name}.{part}": wrong}, copy / "model.safetensors")
        assert advice in export_error(copy)
    for wrong in ({"quant_method": "bitsandbytes"}, {"quant_method": "awq", "version": "gemv"}):
        tiny.edit_json(folder / "config.json", quantization_config=wrong)
        assert repr(list(wrong.values())[-1]) in export_error(folder)


def test_settings_in_a_file_of_their_own_are_checked_and_read_in_any_case(tmp_path):
    reference = save_packed(tiny.random_model("llama", **WIDE), tmp_path, "gptq_v2", 4, 32)
    tiny.edit_json(tmp_path / "config.json", drop=["quantization_config"])
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "checkpoint_format": "GPTQ_V2"}')
    assert imported(tmp_path, reference, tmp_path)["layers.0.o_proj"] == ("int4_zero32", 0)
    tiny.edit_json(tmp_path / "quantize_config.json", checkpoint_format="marlin")
    assert "checkpoint_format = 'marlin'" in export_error(tmp_path)
