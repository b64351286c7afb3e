"""The files that people write: model_map.yaml and config.json."""

import json

import pytest
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from aot.architectures.registry import read_spec
from aot.catalog import MODEL_MAP, Row, find_row, read_map, read_rows
from runtime import IngotError
from tests.conftest import shared
from tests.support import tiny

SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
}


def test_rows_are_found_by_name_and_by_id():
    assert find_row("llama2_7b") == find_row("meta-llama/Llama-2-7b-chat-hf")
    assert (find_row("llama2_7b").stop_token, find_row("llama2_7b").max_tokens) == ([2], 4096)
    assert find_row("TinyPixel/small-llama2").chat_template
    assert find_row("Trelis/Llama-2-7b-chat-hf-function-calling-v2").system_prompt
    assert find_row("owner/name") == Row("owner/name")


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_files_as_editors_save_them(checkpoint, tmp_path, save):
    for source in (MODEL_MAP, checkpoint("llama") / "config.json"):
        (tmp_path / source.name).write_bytes(save(source.read_text(encoding="utf-8")))
    assert read_map(tmp_path / MODEL_MAP.name) == read_rows()
    assert read_spec(tmp_path) == read_spec(checkpoint("llama"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: [", "not valid YAML"),
        ("[]", "must map"),
        ("a: {max_tokens: 5}", "row a: add an hf_model_name"),
        ("a: {hf_model_name: x/y, stop_tokens: 2}", "no field 'stop_tokens'"),
        ("a: {hf_model_name: x/y, stop_token: </s>}", "must be a token id"),
        ("a: {hf_model_name: x/y, max_tokens: 0}", "must be a positive"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_bad_model_maps(tmp_path, text, cause):
    (tmp_path / "map.yaml").write_text(text)
    with pytest.raises(IngotError, match=cause):
        read_map(tmp_path / "map.yaml")


@pytest.mark.parametrize(
    "name",
    [
        "Llama-2-7b-chat",
        "Llama-3.1-8B-Instruct",
        "Llama-3.2-1B-Instruct",
        "Mistral-7B-v0.1",
        "Mistral-Nemo-Instruct-2407",
        "Mixtral-8x7B",
    ],
)
def test_published_configs_read_as_in_transformers(name):
    folder = shared(f"data/configs/{name}")
    ours, theirs = read_spec(folder).to_config(), transformers.AutoConfig.from_pretrained(folder)
    frequencies = LlamaRotaryEmbedding(theirs).inv_freq.tolist()
    assert ours.pop("rope_frequencies") == pytest.approx(frequencies, rel=1e-5)
    assert ours.pop("head_dim") == 2 * len(frequencies)  # A Mixtral's config leaves it unset.
    assert not any(ours.pop(field) for field in ("qkv_bias", "o_bias", "qk_norm"))
    dense = {"num_local_experts": 0, "num_experts_per_tok": 0}
    assert ours == {field: getattr(theirs, field, dense.get(field)) for field in ours}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*Use a model of one of these: gemma3, gemma3_text, "),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"model_type": "mistral", "attention_bias": True}, "attention_bias"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "mistral", "layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"model_type": "gemma3_text", "hidden_activation": "relu"}, "hidden_activation"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"model_type": "gemma3"}, "has no text_config"),
        ({"model_type": "gpt_oss", "swiglu_limit": 5.0}, "swiglu_limit = 5.0"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "rope_parameters"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers must list 2"),
        ({"model_type": "phi3", "rope_scaling": {"type": "longrope"}}, "short_factor must list"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.7}, "partial_rotary_factor"),
        ({"model_type": "granite", "residual_multiplier": 0}, "residual_multiplier is 0"),
        ({"residual_multiplier": 0.22}, "residual_multiplier = 0.22"),
        ({"head_dim": 516}, "head_dim is 516"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "'dynamic'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_key_value_heads": 3}, "must divide"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(llama_copy, change, cause):
    tiny.edit_json(llama_copy / "config.json", **change)
    with pytest.raises(IngotError, match=cause):
        read_spec(llama_copy)


@pytest.mark.parametrize("text", ["", "{", json.dumps([1])])
def test_a_broken_config_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(IngotError, match=r"config\.json .*JSON"):
        read_spec(tmp_path)
