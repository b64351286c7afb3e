"""MC-MoE's files, and giving each expert its bits."""

import json
import os
import pickle
import shutil
from dataclasses import replace
from functools import partial
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aot import export as exporting
from aot.architectures.registry import read_spec
from aot.build.request import ExportRequest
from aot.catalog import Row
from aot.checkpoint.source import CheckpointSource
from aot.checkpoint.source_model import SourceModel
from aot.methods.experts import allocation, files
from aot.methods.experts.calibration import expert_format, measure_experts
from aot.methods.gptq.allocation import BitBudget
from aot.methods.gptq.calibration import Calibration, calibrate
from aot.methods.saving import ResumeState
from aot.model.decoder import Model
from aot.model.reference import ReferenceModel
from aot.model.tensors import CheckpointTensors
from aot.quant.formats import FORMATS
from aot.quant.quantize import quantize
from aot.targets import choose_target
from runtime import Engine, IngotError
from runtime.format.builds import EXPERT_RULES
from runtime.format.manifest import Manifest
from runtime.system import hardware
from tests.conftest import EXACT, export, export_error, generate_ids, need_device, random_tokens, shared
from tests.support import mixing, tiny
from tests.support.tuning import ingot, ingot_error


@pytest.fixture(scope="module")
def original():
    folder = shared("fixtures/mcmoe")
    return folder, np.load(folder / "expected.npz")


def widths_of(build):
    return json.loads((build / "expert_bits.json").read_text())["bits"]


def test_the_originals_model_dequantized(original, tmp_path):
    """One module serves with and without pruning, as a ratio of 0 skips nothing."""
    folder, expected = original
    tokens = expected["input_ids"].tolist()
    for name, ratios, count in [("", (0, 0), None), ("pruned_", (0.402, 0.494), -2)]:
        path = mixing.save_pruning(tmp_path / "pruning.json", *({"ratio": each} for each in ratios), protected_tokens=0)
        engine = Engine(export(folder / "model", *EXACT, "--prune-experts", path))
        np.testing.assert_allclose(engine.logits(tokens)[:count], expected[f"{name}logits"][:count], rtol=0, atol=1e-4)
        assert name or generate_ids(engine, tokens, count=12) == expected["greedy"].tolist()
    assert expected["protected_tokens"].tolist() == [[102, 103]] * 2, "it protects the prompt's end, and we cannot"


@pytest.mark.parametrize(
    ("backend", "target"),
    [("cpu", "host"), *(pytest.param("vulkan", each, marks=pytest.mark.slow) for each in ("host", "portable"))],
)
def test_the_originals_model_with_its_codes(original, backend, target):
    """All but the portable kernels round activations, which sends a few tokens to another expert."""
    need_device(backend)
    folder, expected = original
    build = export(folder / "model", "--backend", backend, "--target", target)
    engine, tokens = Engine(build), expected["input_ids"].tolist()
    assert widths_of(build) == json.loads((folder / "allocation/expected.json").read_text())["bits_by_budget"]["16"]
    errors = np.linalg.norm(engine.logits(tokens) - expected["logits"], axis=1) / np.linalg.norm(
        expected["logits"], axis=1
    )
    assert np.quantile(errors, 0.9) < (0.002 if target == "portable" else 0.03)
    assert generate_ids(engine, tokens, count=12) == expected["greedy"].tolist()


def test_the_originals_rows(original):
    checkpoint, expected = CheckpointSource.open(str(original[0] / "model")).checkpoint(), original[1]
    for key in (each for each in expected if each.startswith("rows:")):
        matrix = checkpoint.read_raw(name := f"{key[5:]}.weight")
        np.testing.assert_allclose(matrix[[0, 1, -2, -1]], expected[key], rtol=0, atol=1e-7)
        assert torch.equal(
            checkpoint.read_quantized(name, checkpoint.quant_info(name).fmt, *matrix.shape).dequantize(), matrix
        )


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"quant_scale": True}, "quant_scale = True"),
        ({"axis": 0}, "axis = 0"),
        ({"nbits": 2}, "do not fit their meta"),
        ({"shape": (256, 256)}, "do not fit their meta"),
        ({"shape": (128, 256)}, "config.json belong"),
        ({"zero": None}, "do not fit their meta"),
        ({"scale": torch.full((256, 1), torch.nan).half()}, "not finite"),
        ({"packing": os.getcwd}, "holds more than MC-MoE saves"),
    ],
)
def test_a_saved_model_that_is_refused(original, tmp_path, changes, said):
    modules = torch.load(original[0] / "model/qmodel.pt")
    modules["model.layers.0.block_sparse_moe.experts.0.w1"]["meta"] |= changes
    torch.save(modules, tmp_path / "qmodel.pt")
    shutil.copy(original[0] / "model/config.json", tmp_path)
    assert said in export_error(tmp_path)


def test_a_saved_model_in_torchs_old_format(original, tmp_path):
    folder = original[0] / "model"
    torch.save(torch.load(folder / "qmodel.pt"), tmp_path / "qmodel.pt", _use_new_zipfile_serialization=False)
    shutil.copy(folder / "config.json", tmp_path)
    old, new = (CheckpointSource.open(str(each)).checkpoint() for each in (tmp_path, folder))
    assert list(old) == list(new)
    assert all(torch.equal(old.read_raw(name), new.read_raw(name)) for name in new)


def test_the_originals_allocation_for_every_budget(original):
    config, folder = read_spec(original[0] / "model"), original[0] / "allocation"
    expected = json.loads((folder / "expected.json").read_text())["bits_by_budget"]
    found = {
        bits: files.read_widths(folder, config, allocation.layer_budget(int(bits) / 8, 8, "mcmoe")) for bits in expected
    }
    assert found == expected
    assert len(found) == 9
    assert files.read_widths(folder / "experts_mixture_bitwidth_combination_16bit.pkl", config, None) == expected["16"]
    options = ["--expert-allocation", folder, "--expert-bits=2", "--calibration=none"]
    options += ["--backend=vulkan", "--target=portable"]  # It is not run, and this compiles fastest.
    build = export(original[0] / "model", *options)
    assert widths_of(build) == expected["16"]


class Running:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class InAStorage(Running):
    def __reduce__(self):
        return torch.storage._load_from_bytes, (pickle.dumps(Running(self.path), 2),)


@pytest.mark.parametrize("kind", [Running, InAStorage])
def test_a_pickle_runs_nothing(checkpoint, tmp_path, kind):
    (path := tmp_path / "bits.pkl").write_bytes(pickle.dumps({0: kind(tmp_path / "ran")}))
    assert "Cannot read" in export_error(checkpoint("mixtral"), "--expert-allocation", path)
    assert not (tmp_path / "ran").exists()


@given(st.integers(0, 200), st.binary(max_size=4), st.integers(0, 4))
def test_a_damaged_pickle_is_read_or_refused(checkpoint, tmp_path_factory, at, added, cut):
    data = pickle.dumps({layer: dict.fromkeys(range(8), 2) for layer in range(2)}, 2)
    (path := tmp_path_factory.getbasetemp() / "damaged.pkl").write_bytes(
        data[: at // 2] + added + data[at // 2 + cut :]
    )
    try:
        widths = files.read_widths(path, read_spec(checkpoint("mixtral")), None)
    except IngotError:
        return
    assert np.isin(widths, range(1, 7)).sum() == 16


@pytest.mark.parametrize(
    ("bits", "options", "said"),
    [
        ([[2] * 8], [], "2 layers"),
        ([[2] * 8, [2] * 9], [], "8 experts"),
        ([[2] * 8, [2.5] * 8], [], "2.5 bits"),
        ([[2] * 8, ["2"] * 8], [], "finite number"),
        ([[2] * 8] * 2, ["--expert-bits=2"], "Drop --expert-bits"),
        ([[2] * 8] * 2, ["--bits=3"], "Leave it or --expert-allocation out"),
        (None, ["--expert-bits=2", "--quantization=int8"], "Leave it or --quantization out"),
        (None, ["--expert-bits=1.25", "--expert-rule=mcmoe"], "needs --expert-bits 1.38"),
        (None, ["--expert-rule=mcmoe"], "Give that too"),
        (None, ["--expert-allocation=/no/such.pkl"], "There is no file"),
    ],
)
def test_budgets_that_are_refused(checkpoint, tmp_path, bits, options, said):
    (path := tmp_path / "bits.json").write_text(json.dumps({"format_version": 1, "bits": bits}))
    assert said in export_error(checkpoint("mixtral"), *options, *["--expert-allocation", path] * bool(bits))


def test_a_dense_model_has_no_widths(checkpoint, llama_build):
    assert "use --bits" in export_error(checkpoint("llama"), "--expert-bits=2")
    assert "--expert-bits" in ingot_error("experts", "show", llama_build)
    assert tuple(allocation.RULES) == EXPERT_RULES


@given(st.lists(st.tuples(*[st.integers(0, 9)] * 3), min_size=2, max_size=5), st.integers(3, 11), st.booleans())
def test_the_allocation_is_the_best_of_all(costs, spare, is_published):
    def cost(widths):
        return sum(each[bits - 1] for each, bits in zip(costs, widths, strict=True))

    budget, needed = len(costs) + spare, frozenset({2, 3} if is_published else ())
    fitting = [
        list(each) for each in product((1, 2, 3), repeat=len(costs)) if sum(each) <= budget and needed <= {*each}
    ]
    assert (found := allocation.cheapest(costs, budget, needed)) in fitting
    assert cost(found) == min(map(cost, fitting))
    assert sum(allocation.evenly(spare, len(costs), budget)) == budget


@torch.no_grad()
def test_statistics_are_what_transformers_gives(checkpoint):
    opened, block = SourceModel(str(checkpoint("mixtral"))), tiny.random_model("mixtral").model.layers[1].mlp
    model = ReferenceModel(opened.spec, CheckpointTensors(opened.spec, opened.checkpoint))
    found = measure_experts(model, opened.spec.stages[1][-1], residual := torch.randn(200, 64))
    x = tiny.random_model("mixtral").model.layers[1].post_attention_layernorm(residual)
    exact, (logits, _, choices) = block(x[None]), block.gate(x)
    for name, matrix in mixing.matrices(block.experts):
        if name.startswith("5."):
            matrix.copy_(quantize(matrix, expert_format(2, matrix.shape[1])).dequantize())
    is_chosen = (choices == 5).any(1)
    assert found.frequency[5] == is_chosen.sum()
    assert found.weight[5] == pytest.approx(logits.softmax(1)[is_chosen, 5].sum().item(), rel=1e-4)
    assert found.loss[5][1] == pytest.approx((block(x[None]) - exact).norm().item(), rel=1e-4)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A checkpoint whose first experts matter most, and whose last is never chosen. It has a text."""
    model, folder = tiny.random_model("mixtral", num_hidden_layers=1), tmp_path_factory.mktemp("uneven")
    block = model.model.layers[0].mlp
    block.experts.down_proj.data *= torch.tensor([2, 2, 2, 0.4, 0.4, 0.05, 0.05, 1])[:, None, None]
    model.model.embed_tokens.weight.data[:, 0], block.gate.weight.data[:, 0] = 3, -10 * torch.eye(8)[7]
    block.experts.gate_up_proj.data[..., 0] = model.model.layers[0].self_attn.v_proj.weight.data[:, 0] = 0
    words = np.random.default_rng(0).choice(" ".join(tiny.CORPUS).split(), 3000)
    (folder / "text.txt").write_text(" ".join(words), encoding="utf-8")
    return tiny.save(model, folder / "model"), folder / "text.txt"


def kl(build, model, text):
    return json.loads(ingot("perplexity", build, text, "--reference", model, "--context=128", "--json"))["kl"]


def test_making_one(uneven, tmp_path, capsys):
    model, text = uneven
    build = export(model, "--expert-bits=2", "--calibration", text)
    assert widths_of(build) == [[3, 3, 3, 2, 2, 1, 1, 1]]
    assert json.loads((build / "expert_bits.json").read_text())["frequency"][0][7] == 0
    assert Manifest.load(build).formats["layers.0.gate_up_proj.0"] == "int3_zero64"
    assert "expert 3   2" in capsys.readouterr().err
    *grid, path = ingot("experts", "show", build).splitlines()
    assert [each[-1] for each in grid[2:]] == list("33322111")
    assert [each.text for each in ElementTree.parse(path).getroot()][-15::2] == list("33322111")

    plain = export(model, "--expert-allocation", build / "expert_bits.json", "--calibration=none")
    (backward := tmp_path / "bits.pkl").write_bytes(pickle.dumps({0: dict(enumerate(widths_of(build)[0][::-1]))}))
    other = export(model, "--expert-allocation", backward, "--calibration", text)
    assert (widths_of(plain), widths_of(other)) == (widths_of(build), [[1, 1, 1, 2, 2, 3, 3, 3]])
    assert 1.5 * kl(build, *uneven) < min(kl(plain, *uneven), kl(other, *uneven))


def test_a_budget_for_the_whole_model(uneven, tmp_path):
    """The last passage repeats one token, and so leaves most experts unused."""
    opened, tokens = SourceModel(str(uneven[0])), torch.tensor([random_tokens(200), [5] * 200])
    new_model = partial(Model, opened.spec, "mixed", "f16", "", ())
    tensors, budget = CheckpointTensors(opened.spec, opened.checkpoint), BitBudget(new_model, 5, pins_tables=False)
    calibrate(new_model, tensors, lambda: tokens, budget, None, ResumeState(tmp_path))
    model = new_model(plan := Calibration(tmp_path).plan)
    bits = [FORMATS[plan[f"layers.0.down_proj.{expert}"].fmt].bits for expert in (0, 5, 7)]
    assert bits[0] > bits[1] >= bits[2] == 1
    assert 4.9 < model.bits_per_weight <= 5


@pytest.mark.parametrize(("memory", "expected"), [(10**9, ("int4", None)), (10**5, ("mixed", 2.5))])
def test_the_build_that_writes_the_text_fits_in_memory(checkpoint, monkeypatch, memory, expected):
    monkeypatch.setattr(hardware, "host_memory", lambda: memory)
    monkeypatch.setattr(exporting, "export", lambda request, keeping=None: request)
    request = ExportRequest(Row("any"), choose_target("cpu", None)[0], "mixed", "f16", False, None, expert_bits=2.5)
    writer = exporting._writer(replace(request, calibration="auto"), read_spec(checkpoint("mixtral")))
    assert (writer.quantization, writer.expert_bits, writer.calibration) == (*expected, "builtin")
