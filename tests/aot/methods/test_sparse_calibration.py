"""`ingot calibrate`: against SCAP's own thresholds, transformers, and the build that its file makes."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aot.calibration.passages import split_held_out
from aot.methods.sparse.calibration import SparsityResult, find_rule, search_within_kl
from aot.methods.sparse.targets import DEFAULT_TARGETS, SparsityTarget, parse_targets
from runtime import Engine, IngotError, Sampling
from tests.conftest import export, shared
from tests.support import tiny
from tests.support.pruning import pruned_logits
from tests.support.tuning import ingot, ingot_error


def calibrate(model, output, *options):
    return json.loads(ingot("calibrate", model, "-o", output, "--json", *options))


def save_ids(folder, ids):
    np.save(folder / "ids.npy", ids)
    return f"--calibration={folder / 'ids.npy'}"


@pytest.mark.parametrize(
    ("name", "targets"),
    [("zero", DEFAULT_TARGETS), ("centered", "q,median,0.25,gate,kde,0.3,up,median,0.4,down,kde,0.5")],
)
def test_the_originals_thresholds(name, targets, tmp_path):
    folder = shared("fixtures/scap")
    text = save_ids(tmp_path, np.load(folder / "expected.npz")["calibration_ids"])
    assert not calibrate(folder / "base", tmp_path, text, "--sparsity", targets)["held_out"]
    ours, theirs = (json.loads((each / "calibrated_thresholds.json").read_text()) for each in (tmp_path, folder / name))
    assert ours == {layer: pytest.approx(fields, abs=1e-5) for layer, fields in theirs.items()}


def test_the_report_is_what_transformers_measures(checkpoint, tmp_path):
    ids, file = np.random.default_rng(0).integers(400, size=(5, 40)), tmp_path / "new" / "file.json"
    report = calibrate(
        checkpoint("qwen2"), file, save_ids(tmp_path, ids), "--passages=4", "--sparsity=k=.2,down:kde:.5"
    )
    assert (report["calibration_tokens"], report["judged_tokens"], report["held_out"]) == (160, 30, True)

    model, held_out = tiny.random_model("qwen2"), ids[2].tolist()
    (sparse, shares), (dense, _) = (pruned_logits(model, file, held_out, start) for start in (10, 40))
    sparse, dense = (each[10:].log_softmax(1) for each in (sparse, dense))
    assert report["sparsity"]["kinds"] == pytest.approx(shares)
    assert report["kl"] == pytest.approx((dense.exp() * (dense - sparse)).sum(1).mean().item(), rel=1e-3)
    assert report["top_1_agreement"] == pytest.approx((dense.argmax(1) == sparse.argmax(1)).float().mean().item())
    calibrated = [pruned_logits(model, file, each.tolist(), 0)[1] for each in np.delete(ids, 2, 0)]
    assert np.mean([[each["k"], each["down"]] for each in calibrated], 0) == pytest.approx([0.2, 0.5], abs=1e-3)


@pytest.mark.parametrize("source", ["own text", "a file", "random weights"])
def test_a_build_reaches_the_targets(checkpoint, tmp_path, source):
    (text := tmp_path / "text.txt").write_text("\r\n\r\n".join(tiny.CORPUS * 60), encoding="utf-8-sig")
    weights = ["--random-weights"] * (source == "random weights")
    options = [f"--calibration={text}"] * (source == "a file")
    report = calibrate(checkpoint("llama"), tmp_path, "--passages=6", *weights, *options)
    engine = Engine(export(checkpoint("llama"), "--thresholds", report["file"], *weights))
    reply = engine.generate("The quick", Sampling(temperature=1, seed=0), max_tokens=200, ignore_eos=True).finish()
    for reached in (report["sparsity"]["kinds"], reply.sparsity.kinds):
        assert reached == pytest.approx({"gate": 0.35, "up": 0.35, "down": 0.55}, abs=0.03)


def test_max_kl_finds_the_last_level_within_it(checkpoint, tmp_path):
    options = (save_ids(tmp_path, np.random.default_rng(0).integers(400, size=(10, 64))), "--passages=8", "--force")
    found = calibrate(checkpoint("llama"), tmp_path, *options, "--max-kl=0.02", "--sparsity=down,0.5")
    level = json.loads((tmp_path / "calibrated_thresholds.json").read_text()).popitem()[1]["target_sparsity"]
    assert found["targets"] == f"down,zero,{level}"
    assert (
        found["kl"]
        <= 0.02
        < calibrate(checkpoint("llama"), tmp_path, *options, f"--sparsity=down,{level + 0.01}")["kl"]
    )


@given(st.floats(1e-9, 10), st.floats(2, 6), st.floats(0, 3))
def test_the_search_on_any_rising_curve(budget, power, bend):
    def kl(sparsity):
        return sparsity**power * (1 + bend * sparsity**3)

    def attempt(targets):
        tries.append(targets["down"].sparsity)
        assert targets["up"].sparsity == pytest.approx(tries[-1] * 35 / 55, abs=1e-4)
        return SparsityResult(targets, {}, None, kl(tries[-1]), 1)

    tries, allowed = [], [each / 100 for each in range(1, 96) if kl(each / 100) <= budget]
    if allowed:
        assert search_within_kl(budget, parse_targets(DEFAULT_TARGETS), attempt).targets["down"].sparsity == allowed[-1]
    else:
        with pytest.raises(IngotError, match="Raise --max-kl"):
            search_within_kl(budget, parse_targets(DEFAULT_TARGETS), attempt)
    assert len(tries) <= 6


@given(st.integers(1, 40), st.integers(1, 32))
def test_no_passage_is_lost_or_used_twice(total, count):
    used, held_out = split_held_out(range(total), count)
    assert (sorted(used + held_out), len(used)) == (list(range(total)), min(total, count))


def test_kde_finds_the_peak_of_few_or_equal_entries():
    torch.manual_seed(0)
    skewed = torch.cat([torch.randn(30, 20) * 0.05 + 2, torch.rand(30, 20) * 9 - 8])
    assert find_rule(skewed, torch.eye(20), SparsityTarget("kde", 0.3)).mode == pytest.approx(2, abs=0.05)
    assert find_rule(torch.full((1, 3), 1.5), torch.eye(3), SparsityTarget("kde", 0.3)) == (1.5, 0)


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ("--sparsity=", "Cannot read --sparsity"),
        ("--sparsity=up,zero,-0.3", "Cannot read --sparsity"),
        ("--sparsity=up,zero,35", "must be a share"),
        ("--sparsity=head,zero,0.3", "'head' is no kind of projection"),
        ("--sparsity=up,mean,0.3", "'mean' is no method"),
        ("--sparsity=up,0.3,up,0.4", "names up twice"),
        ("--calibration=missing.txt", "There is no file"),
        ("--calibration=short.txt", "Give at least 1024"),
        ("--calibration=floats.npy", "Give whole numbers"),
        ("--calibration=large.npy", "has the token 400"),
        ("--calibration=pickled.npy", "Cannot read"),
        ("--output=short.txt", "is there already"),
        ("--output=short.txt/below", "Cannot write in"),
    ],
)
def test_refusals(checkpoint, tmp_path, monkeypatch, option, advice):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("Hello")
    for name, array in {"floats": np.ones((2, 9)), "large": [[1, 400]], "pickled": np.array([{}])}.items():
        np.save(name, array)
    assert advice in ingot_error("calibrate", checkpoint("llama"), option)
    assert (tmp_path / "short.txt").read_text() == "Hello"
    assert not list(tmp_path.glob("*.json"))
