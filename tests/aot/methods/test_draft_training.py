"""`ingot draft train`, on a tiny model."""

import json
from contextlib import suppress
from itertools import count

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from aot.cache import keys
from aot.calibration.generation import PassageWriter, RecordedPassage
from aot.checkpoint.source_model import SourceModel
from aot.methods.draft import texts, training
from aot.methods.draft.texts import read_training_text
from aot.methods.draft.trainable import TrainableHead
from aot.methods.draft.training import Corpus
from aot.methods.draft.training_dir import training_dir
from runtime import Engine, IngotError, Speculation
from runtime.format.batch import Chunk
from runtime.text.template import exchange
from tests.conftest import EXACT, GREEDY, export
from tests.support import tiny
from tests.support.releases import run_released
from tests.support.tuning import ingot, ingot_error

PUBLISHED = {"embed_tokens.weight", "fc.weight", "fc.bias", "layers.0.post_attention_layernorm.weight"}
PUBLISHED |= {f"layers.0.self_attn.{each}_proj.weight" for each in "qkvo"}
PUBLISHED |= {f"layers.0.mlp.{each}_proj.weight" for each in ("gate", "up", "down")}


@pytest.fixture(autouse=True)
def _ticking(monkeypatch):
    """Budgets count looks at the clock, so that a slow machine does the same work."""
    monkeypatch.setattr(training, "monotonic", (each / 10 for each in count()).__next__)


def train(model, output, *options, minutes=3):
    return json.loads(ingot("draft", "train", model, "-o", output, f"--minutes={minutes}", "--json", *options))


def interrupt(patch, owner, name, after):
    calls, method = count(), getattr(owner, name)

    def interrupted(*arguments):
        if next(calls) == after:
            raise KeyboardInterrupt
        return method(*arguments)

    patch.setattr(owner, name, interrupted)


def test_a_trained_head_is_published_and_drafts_as_reported(tmp_path, monkeypatch):
    """With small weights in its layers, the model's next token mostly follows from its last."""
    model, output = tiny.random_model("llama", initializer_range=0.04), tmp_path / "head"
    model.model.embed_tokens.weight.data *= 6
    model.lm_head.weight.data *= 10
    folder = tiny.save(model, tmp_path / "model")
    held_out, measure = [], TrainableHead.acceptance
    monkeypatch.setattr(TrainableHead, "acceptance", lambda *given: held_out.extend(given[1]) or measure(*given))
    report = train(folder, output, "--vocabulary=384")
    assert 179 < report["writing_seconds"] + report["learning_seconds"] < 182 or report["passes"] >= 12
    assert {each.name for each in output.iterdir()} == {"config.json", "pytorch_model.bin", "ingot.json"}
    assert set(torch.load(output / "pytorch_model.bin", weights_only=True)) == PUBLISHED

    engine = Engine(export(folder, "--draft", output), speculation=Speculation(method="eagle", total_token=2))
    replies = [engine.chat(exchange(each), GREEDY, max_tokens=60, ignore_eos=True).finish() for each in tiny.CORPUS]
    assert engine.scheduler.accepted_drafts / sum(each.steps for each in replies) > 0.5

    engine, hits = Engine(export(folder, "--draft", output, *EXACT)), []
    head = engine.scheduler.speculator.drafter
    for tokens, states, start in held_out:
        wanted, rows = (states @ model.lm_head.weight.data.numpy().T).argmax(1), len(tokens) - 1
        logits, _ = head.forward([(Chunk(tokens[1:], range(rows), rows), states[:-1].astype(np.float32))])
        hits += list(head.token_ids[logits.argmax(1)] == wanted[1:])[start - 1 :]
    assert np.mean(hits) == pytest.approx(report["acceptance"], abs=0.02)
    assert "a draft head already" in ingot_error("draft", "train", folder, "-o", output)


def test_it_goes_on_after_an_interruption_in_either_stage(checkpoint, tmp_path, monkeypatch, capsys):
    model, work = checkpoint("llama"), tmp_path / "unfinished"

    def stopped_in(*where):
        with monkeypatch.context() as patch:
            interrupt(patch, *where)
            with pytest.raises(SystemExit, match="130"):
                train(model, tmp_path, minutes=5)
        assert "Run the same command to go on" in capsys.readouterr().err
        return Corpus(work)

    begun = stopped_in(PassageWriter, "_passage", 45)
    written = stopped_in(TrainableHead, "loss", 10)
    assert 0 < begun.tokens < written.tokens
    assert [each.tokens.tolist() for each in begun.passages] == [
        each.tokens.tolist() for each in written.passages[: len(begun.passages)]
    ]
    assert len({each.tokens.tobytes() for each in written.passages}) == len(written.passages)
    assert stopped_in(TrainableHead, "loss", 5).tokens == written.tokens
    saved = load_file(work / "learner.safetensors")
    assert (saved["progress"][0], saved["fc.weight/step"]) == (15, 15)
    assert "another model" in ingot_error("draft", "train", checkpoint("qwen2"), "-o", tmp_path)
    assert train(model, tmp_path, minutes=0.1)["text_tokens"] == written.tokens
    assert not work.exists()


# Stops after three steps of learning. Random passages stand for the model's own, so that nothing is compiled.
RELEASED_TRAINING = """
import sys
from pathlib import Path
import numpy as np
from aot.draft import training
from aot.draft.corpus import Passage
from aot.draft.learner import Learner
from aot.draft.texts import read_training_text
from aot.origin import Opened

model, text, output = sys.argv[1:]
random, steps, loss = np.random.default_rng(0), [], Learner.loss
passages = [Passage(random.integers(400, size=40), random.normal(size=(40, 64)).astype("f2"), 9) for _ in range(8)]
training._write = lambda _, __, corpus, *___: corpus.add(passages, 1.0)
Learner.loss = lambda *given: sys.exit(0) if len(steps) == 3 else steps.append(1) or loss(*given)
training.train(Opened(model), lambda: None, read_training_text(Path(text)), 600, 0, Path(output), False)
"""


def test_it_goes_on_with_a_run_that_the_release_began(released, llama_copy, tmp_path, monkeypatch):
    (text := tmp_path / "text.txt").write_text(" ".join(tiny.CORPUS), encoding="utf-8")
    run_released(released, "-c", RELEASED_TRAINING, llama_copy, text, tmp_path / "head")
    (llama_copy / "model.safetensors").chmod(0o600)
    interrupt(monkeypatch, TrainableHead, "loss", 2)
    with pytest.raises(SystemExit, match="130"):
        train(llama_copy, tmp_path / "head", "--text", text)
    assert load_file(tmp_path / "head/unfinished/learner.safetensors")["progress"][0] == 5


def test_it_goes_on_with_a_run_begun_on_more_text_than_is_now_read(checkpoint, tmp_path, monkeypatch):
    model, output = checkpoint("llama"), tmp_path / "head"
    (text := tmp_path / "text.txt").write_text(" ".join(tiny.CORPUS), encoding="utf-8")
    plan = {"model": SourceModel(str(model)).base.fingerprint, "text": keys.key(read_training_text(text))}
    with suppress(KeyboardInterrupt), training_dir(output, plan, False) as work:
        (work / "00000.safetensors").touch()
        raise KeyboardInterrupt
    monkeypatch.setattr(texts, "MAX_CHARACTERS", 20)
    interrupt(monkeypatch, training, "Corpus", 0)  # It is opened only once the run has been taken for the same.
    with pytest.raises(SystemExit, match=r"^130$"):
        train(model, output, "--text", text)


def test_the_states_are_the_models_own(checkpoint):
    """Passages share prefixes and take each other's slots."""
    writer = PassageWriter(Engine(export(checkpoint("llama"), *EXACT), cache_slots=3000, window="auto"), 0)
    steps, model = count(), tiny.random_model("llama").model
    passages = [each for ended in writer.run(writer.scripts(None), lambda: next(steps) > 500) for each in ended]
    assert sum(bool(each.reply_start) for each in passages) > 8
    for each in passages[::3]:
        expected = model(torch.from_numpy(each.tokens)[None].long()).last_hidden_state[0].detach()
        np.testing.assert_allclose(each.states, expected, rtol=0, atol=0.01)


def test_the_users_text(checkpoint, tmp_path):
    chats = [
        {"prompt": "a b c"},
        {"messages": exchange("hi", "The quick brown fox.")},
        {"conversations": [{"from": "Human", "value": "naïve"}, {"from": "gpt", "value": "café au lait"}]},
    ]
    (lines := tmp_path / "chats.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, chats * 2)), "utf-8")
    (listed := tmp_path / "chats.json").write_text(json.dumps(chats * 2))
    assert read_training_text(lines) == read_training_text(listed)
    assert read_training_text(lines)[2] == exchange("naïve", "café au lait")
    assert 100 < train(checkpoint("llama"), tmp_path / "chats", "--text", lines)["text_tokens"] < 700
    (plain := tmp_path / "plain.txt").write_text(tiny.CORPUS[0] * 200)
    assert train(checkpoint("llama"), tmp_path / "plain", "--text", plain)["held_out_tokens"] > 100
    plain.write_text("Too short.")
    assert "more --text" in ingot_error("draft", "train", checkpoint("llama"), "-o", tmp_path / "x", "--text", plain)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "is empty"),
        ('{"prompt": "a"}\n{"prompt', "line 2 is not valid JSON"),
        ('{"messages": []}', "line 1 is not a chat"),
        ('{"messages": [{"role": "user"}]}', "without a role or without text"),
    ],
)
def test_bad_text_is_refused_before_any_work(tmp_path, text, cause):
    (file := tmp_path / "chats.jsonl").write_text(text)
    assert cause in ingot_error("draft", "train", "not/fetched", "-o", tmp_path / "head", "--text", file)
    assert not (tmp_path / "head").exists()


def test_nothing_else_is_overwritten(checkpoint, tmp_path):
    assert "something other than a head" in ingot_error("draft", "train", "a/b", "-o", checkpoint("llama"), "--force")
    with (
        pytest.raises(IngotError, match="Another run"),
        training_dir(tmp_path, {}, False),
        training_dir(tmp_path, {}, True),
    ):
        pass


def test_a_head_learns_on_another_device(checkpoint):
    """The meta device stands for a GPU: as on one, torch refuses to mix its tensors with the CPU's."""
    model, random = SourceModel(str(checkpoint("llama"))), np.random.default_rng(0)
    passages = [RecordedPassage(random.integers(400, size=20), random.normal(size=(20, 64)), 0) for _ in range(3)]
    head = TrainableHead(model.spec, torch.randn(400, 64), torch.randn(400, 64), passages, torch.device("meta"))
    head.loss(passages).backward()
    assert {each.grad.device.type for each in head.weights.values()} == {"meta"}
