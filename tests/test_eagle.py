"""EAGLE heads against the original's files and results."""

import numpy as np
import pytest

from runtime import Engine, Speculation
from runtime.batch import Run
from runtime.hardware import DRIVERS
from runtime.speculation.speculator import Speculator
from tests.conftest import EXACT, GREEDY, export, need_device, shared

SIZES = {"default": dict(total_token=59, depth=5, top_k=10), "small": dict(total_token=12, depth=3, top_k=4)}


@pytest.fixture(scope="module")
def originals():
    return shared("fixtures/eagle")


@pytest.fixture(scope="module")
def expected(originals):
    return np.load(originals / "expected.npz")


def engine_of(originals, backend="cpu"):
    need_device(backend)
    return Engine(export(originals / "target", "--draft", originals / "draft", *EXACT, "--backend", backend))


@pytest.mark.parametrize("backend", DRIVERS)
def test_the_originals_states_and_logits(originals, expected, backend):
    engine, count = engine_of(originals, backend), len(expected["input_ids"])
    engine.logits(expected["input_ids"])
    states = engine.step.states.rows[:count]
    np.testing.assert_allclose(states, expected["target_hidden"], rtol=0, atol=1e-4)
    run = Run(expected["draft_input_ids"].tolist(), range(count), count)
    logits, estimates = engine.scheduler.speculator.head.read([(run, states)])
    np.testing.assert_allclose(estimates, expected["draft_hidden"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(logits, expected["draft_logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("backend", DRIVERS)
def test_the_originals_first_tree_and_rounds(originals, expected, monkeypatch, backend, size):
    trees, learn = [], Speculator.learn
    monkeypatch.setattr(Speculator, "learn", lambda self, drafts: (trees.extend(drafts.values()), learn(self, drafts)))
    rounds, speculation = expected[f"{size}_round_lengths"].tolist(), Speculation(method="eagle", **SIZES[size])
    reply = engine_of(originals, backend).generate(
        expected["input_ids"], GREEDY, max_tokens=sum(rounds) + 8, ignore_eos=True, speculation=speculation
    )
    tokens = reply.finish().token_ids
    assert tokens[: len(expected["greedy"])] == expected["greedy"].tolist()[: len(tokens)]
    assert np.diff([each.start for each in trees]).tolist()[: len(rounds)] == rounds

    first = trees[0].tree
    nodes = [first.root, *(each for each in first.nodes if each in first.rows)]
    assert [each.token for each in nodes] == expected[f"{size}_tree_tokens"].tolist()
    assert [each.depth for each in nodes] == expected[f"{size}_tree_depth"].tolist()
    mask = [[row.path[: len(column.path)] == column.path for column in nodes] for row in nodes]
    assert mask == expected[f"{size}_tree_mask"].astype(bool).tolist()
    leaves = {tuple(np.flatnonzero(row)) for row, node in zip(mask, nodes, strict=True) if not first.guesses(node)}
    assert leaves == {tuple(each[each >= 0]) for each in expected[f"{size}_tree_paths"]}
