"""The default build: its mix of formats, the built-in text, and the input scales that are found on it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from aot.architectures.registry import parse_spec
from aot.methods.awq import text
from aot.methods.awq.passages import builtin_passages
from aot.model import archive
from aot.model.decoder import Model
from aot.model.mix import default_mix, with_input_scales
from aot.quant.formats import INT4, pack
from aot.quant.quantize import quantize
from aot.quant.scaling import Scaling
from benchmarks.shapes import WITH_MIXTRAL, model_type
from runtime import Engine
from runtime.format.manifest import Manifest, TextSettings
from tests.conftest import PLAIN, export, random_tokens
from tests.support import tiny
from tests.support.pruning import pruned_logits, save_thresholds
from tests.support.rounding import as_built, scalings_of

SHAPES = WITH_MIXTRAL | {
    "1.7b": WITH_MIXTRAL["135m"]
    | dict(
        num_hidden_layers=24, hidden_size=2048, intermediate_size=8192, num_attention_heads=32, num_key_value_heads=32
    )
}
SETTINGS = TextSettings(tiny.TEMPLATE, {"bos_token": "<s>"}, [2], None)


def spec_of(shape):
    return parse_spec(SHAPES[shape] | {"model_type": model_type(SHAPES[shape])}, shape)


def default_model(spec):
    with torch.device("meta"):
        formats = default_mix(spec)
        return Model(
            spec, "int4", "f16", "", plan=with_input_scales(Model(spec, "int4", "f16", "", plan=formats), formats)
        )


def with_outliers(name):
    """The same function, but a few inputs of each MLP's and attention's first matrices are large, as in real models."""
    model = tiny.random_model(name)
    for layer in model.model.layers:
        for norm, block in [(layer.input_layernorm, layer.self_attn), (layer.post_attention_layernorm, layer.mlp)]:
            norm.weight.data[::16] *= 30
            for key, each in block.named_parameters():
                if each.ndim > 1 and "o_proj" not in key and "down_proj" not in key:
                    each.data[..., ::16] /= 30
    return model


@pytest.mark.parametrize(
    ("shape", "theirs", "share"), [("135m", 6.165, 0.92), ("360m", 5.943, 0.92), ("1.7b", 4.926, 1)]
)
def test_the_mix_is_no_larger_than_q4_k_m(shape, theirs, share):
    """Those are the sizes of the files that llama-quantize makes of SmolLM2."""
    assert 0.98 * share * theirs < default_model(spec_of(shape)).bits_per_weight <= share * theirs


@pytest.mark.parametrize("shape", SHAPES)
def test_the_mix_has_few_kernels_to_compile(shape):
    model = default_model(spec_of(shape))
    assert len({(name.rpartition(".")[2], each.parts) for name, each in model.linears.items()}) <= 11
    assert all(len({expert.fmt for expert in each.experts}) <= 1 for each in model.linears.values())


def test_thresholds_on_every_linear_change_no_weight(one_layer, tmp_path):
    """Q, K and V differ in format, and panels hold them all in one."""
    rules = dict.fromkeys(["self_attn.v_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"], (0.1, 0.2))
    file, tokens = save_thresholds(tmp_path / "thresholds.json", rules, layers=[0]), random_tokens(12)
    dense, sparse = (Engine(export(one_layer[1], *each)) for each in ([], ["--thresholds", file]))
    assert len(dense.manifest.formats["layers.0.qkv_proj"].split()) == 3
    np.testing.assert_allclose(sparse.logits(tokens), dense.logits(tokens), rtol=0, atol=1e-4)
    expected = pruned_logits(as_built(one_layer[1], dense.manifest), file, tokens, 4)[0].numpy()
    errors = [np.linalg.norm(each.logits(tokens, generated=8) - expected) for each in (sparse, dense)]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("name", ["llama", pytest.param("odd", marks=pytest.mark.slow), "mixtral"])
def test_the_default_is_far_nearer_than_plain_int4(tmp_path, name):
    model, tokens = with_outliers(name), random_tokens(60)
    expected = tiny.logits(model, tokens)
    builds = [export(tiny.save(model, tmp_path), *options) for options in ([], PLAIN)]
    default, plain = (np.median(np.linalg.norm(Engine(each).logits(tokens) - expected, axis=1)) for each in builds)
    assert default < plain / 2
    assert [Manifest.load(each).calibration for each in builds] == ["builtin", None]
    assert [Manifest.load(each).weights_label for each in builds] == ["int4 mix", "int4"]


def test_plain_int4_is_each_matrix_rounded_to_nearest(checkpoint):
    folder, weight = (
        export(checkpoint("llama"), *PLAIN),
        tiny.random_model("llama").model.layers[1].mlp.down_proj.weight,
    )
    names = ("layers.1.down_proj.weight", "layers.1.down_proj.scales")
    expected = dict(zip(names, pack(*quantize(weight.data, INT4)), strict=True))
    torch.testing.assert_close(archive.Mapped(folder / "weights.irpa").read(expected), expected, rtol=0, atol=0)
    assert not any("input_scales" in name for name in Manifest.load(folder).parameters)


def test_random_weights_and_other_backends_share_the_defaults_parts(checkpoint, llama_build, capsys):
    random = export(checkpoint("llama"), "--random-weights")
    assert (random / "model.vmfb").samefile(llama_build / "model.vmfb")
    assert Manifest.load(random).calibration is None
    assert export(checkpoint("llama"), "--calibration=builtin") == llama_build
    other = export(checkpoint("llama"), "--backend=vulkan", "--target=portable")
    assert (other / "weights.irpa").samefile(llama_build / "weights.irpa")
    assert "Measuring activations" not in capsys.readouterr().err


@torch.no_grad()
def test_the_statistics_are_of_transformers_activations(checkpoint):
    model, tokens, inputs = tiny.random_model("qwen3"), torch.tensor([random_tokens(30, each) for each in (0, 1)]), {}
    layer = model.model.layers[1]
    matrices = {
        "layers.1.o_proj": [layer.self_attn.o_proj],
        "layers.1.gate_up_proj": [layer.mlp.gate_proj, layer.mlp.up_proj],
        "lm_head": [model.lm_head],
    }
    for first, *_ in matrices.values():
        first.register_forward_pre_hook(lambda module, x: inputs.update({module: x[0]}))
    model(tokens)
    found = scalings_of(checkpoint("qwen3"), tokens)
    for name, parts in matrices.items():
        columns = torch.cat([each.weight for each in parts]).square().mean(0)
        torch.testing.assert_close(found[name], Scaling.of(inputs[parts[0]].square().mean((0, 1)), columns))


def test_an_expert_that_saw_no_token_leans_on_its_layer(tmp_path):
    """One token chooses two of the eight."""
    found = scalings_of(tiny.save(with_outliers("mixtral"), tmp_path), torch.tensor([[5]]))
    for expert in range(8):
        scales = found[f"layers.0.gate_up_proj.{expert}"].input_scales
        assert scales[::16].log().mean().exp() < 0.3
    flattest = min(found[f"layers.0.down_proj.{expert}"].input_scales.log().std() for expert in range(8))
    assert flattest < 0.05, "the inputs of one expert's down say nothing of another's"


@pytest.mark.parametrize("energies", [[0, 0, 0, 0], [0, 0, 0, 1], [1e30, 1, 2, 1], [1e-40, 0, 1e-42, 1e-41]])
@pytest.mark.parametrize("columns", [[1, 1, 1, 1], [0, 0, 0, 0], [0, 1e9, 1, 1]])
def test_scales_are_bounded_whatever_the_activations(energies, columns):
    scaling = Scaling.of(torch.tensor(energies, dtype=torch.float64), torch.tensor(columns, dtype=torch.float32))
    assert scaling.input_scales.log2().abs().max() <= 5
    matrix = torch.randn(16, 32, generator=torch.manual_seed(0))
    assert scaling.dequantize(scaling.quantize(matrix, INT4)).isfinite().all()


def test_one_huge_input_does_not_hide_the_others_differences():
    energies = torch.tensor([1e12, *[1, 100] * 32])
    scales = Scaling.of(energies, torch.ones(65)).input_scales
    assert scales[0] < scales[2] < scales[1] / 1.5


def test_the_chats_are_in_the_models_template():
    tokenizer, spec = tiny.byte_level_tokenizer(), spec_of("135m")

    def written(settings):
        return tokenizer.decode(builtin_passages(spec, tokenizer, settings).flatten().tolist())

    assert f"user: {text.CHATS[0][0]}\nassistant: " in written(SETTINGS)
    for template in (None, "{{ raise_exception('No.') }}", "{% broken"):
        plain = written(replace(SETTINGS, chat_template=template))
        assert f"{text.CHATS[0][0][1:]}\n\nThe usual" in plain
        assert all(each in plain for each in ("Hanseatic", "top_words", "mercado"))


@pytest.mark.parametrize(("tokenizer", "vocabulary", "context"), [(None, 400, 512), ("own", 20, 512), ("own", 400, 9)])
def test_passages_fit_any_model(tokenizer, vocabulary, context):
    spec = replace(spec_of("135m"), vocab_size=vocabulary, max_position_embeddings=context)
    passages = builtin_passages(spec, tokenizer and tiny.byte_level_tokenizer(), SETTINGS)
    assert 1000 <= passages.numel() <= 2048
    assert passages.shape[1] <= context
    assert passages.max() < vocabulary
