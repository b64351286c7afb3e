"""Bytes become text by their byte-order mark, or else as strict UTF-8. Of a corpus, only the start is read."""

import codecs
import json
import os
import tracemalloc
from types import SimpleNamespace

import pytest

from aot.cache import keys
from aot.calibration import fidelity, passages
from aot.methods.draft import texts
from runtime import IngotError
from runtime.system.files import decode_text, read_text
from tests.support import tiny

PROSE = "Déjà vu, 世界 🙂\nA second line.\n"


@pytest.mark.parametrize(
    "data",
    [
        PROSE.encode(),
        PROSE.encode("utf-8-sig"),
        codecs.BOM_UTF16_LE + PROSE.replace("\n", "\r\n").encode("utf-16-le"),
        codecs.BOM_UTF16_BE + PROSE.encode("utf-16-be"),
        PROSE.replace("\n", "\r").encode(),
    ],
)
def test_text_is_read_as_editors_save_it(data, tmp_path):
    (path := tmp_path / "text.txt").write_bytes(data)
    assert decode_text(data, "The pipe") == read_text(path) == PROSE
    assert read_text(path, 14) == PROSE[:14]


@pytest.mark.parametrize(
    "data",
    [
        b"A\0 stray NUL in prose.",
        b"\0A",
        b"Prose, and much later a NUL: \0",
        "世界 with no mark".encode("utf-16-le"),
        "No mark".encode("utf-16-be"),
        PROSE.encode("utf-32"),
        "Déjà vu".encode("cp1252"),
        PROSE.encode("utf-16")[:-1],
        "Cut short: 世".encode()[:-1],
    ],
)
def test_other_bytes_are_refused_and_not_guessed_at(data):
    with pytest.raises(IngotError, match=r"The pipe is not UTF-8 text.*Save it as UTF-8"):
        decode_text(data, "The pipe")


def vast(path, start):
    """A file of 305 MB that takes no room on the disk. Only its start is text."""
    path.write_text(start, encoding="utf-8")
    os.truncate(path, 305_000_000)
    return path


def test_a_calibration_and_perplexity_read_only_the_start_of_a_corpus(tmp_path, monkeypatch):
    for module in (passages, fidelity):
        monkeypatch.setattr(module, "MAX_CHARACTERS", 5000)
    tokenizer, text = tiny.byte_level_tokenizer(), PROSE * 1000
    engine, path = SimpleNamespace(prompts=SimpleNamespace(tokenizer=tokenizer)), vast(tmp_path / "corpus.txt", text)
    tracemalloc.start()
    try:
        cut, chunks = passages.cut(path, tokenizer, 4, 64), fidelity.read_chunks(path, engine, 2, 64)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    assert cut[0, :64].tolist() == chunks[0].tolist() == tokenizer.encode(text).ids[:64]


CHAT = json.dumps({"prompt": "Déjà vu?"})
CORPORA = {"a.txt": PROSE * 99, "a.jsonl": f"{CHAT}\n" * 99, "a.json": " [\n" + " , ".join([CHAT] * 99) + "]"}


@pytest.mark.parametrize("name", CORPORA)
def test_draft_training_reads_only_the_start_unless_its_run_was_begun_on_more(tmp_path, monkeypatch, name):
    (path := tmp_path / name).write_text(CORPORA[name], encoding="utf-8")
    whole = texts.read_training_text(path)
    monkeypatch.setattr(texts, "MAX_CHARACTERS", 1000)
    start = texts.read_training_text(path)
    assert len(whole) // 4 < len(start) < len(whole) // 2
    assert start == whole[: len(start)]
    for begun, expected in [(whole, whole), (start, start), ("another text", start)]:
        (plan := tmp_path / "plan.json").write_text(json.dumps({"text": keys.key(begun)}))
        assert texts.read_training_text(path, plan) == expected
    assert texts.read_training_text(vast(path, CORPORA[name])) == start


def test_a_fault_early_in_a_long_list_of_chats_is_not_taken_for_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "MAX_CHARACTERS", 1000)
    (path := tmp_path / "a.json").write_text(CORPORA["a.json"].replace(" , ", " ; ", 1))
    with pytest.raises(IngotError, match="not valid JSON after chat 1"):
        texts.read_training_text(path)
