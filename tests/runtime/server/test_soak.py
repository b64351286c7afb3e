"""What keeps a server's memory flat, and the benchmark that watches it."""

import random
import sys

import pytest

from benchmarks import soak
from tests.conftest import run
from tests.support import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")

LOAD_AND_DROP = """
import os, pathlib, sys
from benchmarks.memory import memory
from runtime.engine.prompts import load_tokenizer
path, words = pathlib.Path(sys.argv[1]), sys.stdin.read().splitlines()
for _ in range(4):
    tokenizer = load_tokenizer(path)
    for line in words:
        tokenizer.encode(line)
    print(memory(os.getpid(), "RssAnon"))
"""


def test_a_tokenizer_that_is_gone_leaves_no_words_behind(tmp_path):
    """A tenant may bring one. The process is new, so that no freed memory hides a leak."""
    tiny.byte_level_tokenizer().save(str(path := tmp_path / "tokenizer.json"))
    rng = random.Random(0)
    lines = (" ".join("".join(rng.choices("abcdefgh", k=20)) for _ in range(10)) for _ in range(1000))
    result = run([sys.executable, "-c", LOAD_AND_DROP, path], input="\n".join(lines), check=True)
    _, second, _, last = map(int, result.stdout.split())
    assert last - second < 2**21


def test_only_growth_after_the_warm_up_is_a_fault():
    assert soak.report_growth([100, 200, 250, *[300, 302] * 6], 30) == []
    assert soak.report_growth([300 + period for period in range(soak.PERIODS)], 30) == ["memory grew"]


@pytest.mark.slow
@pytest.mark.download
def test_a_short_soak_gets_only_the_answers_that_it_expects(monkeypatch, capsys):
    """It is over before the warm-up would be, so growth is not judged."""
    monkeypatch.setattr(soak, "MAX_GROWTH", float("inf"))
    monkeypatch.setattr(sys, "argv", ["soak", "--minutes=0.3", "--threads=1"])
    soak.main()
    assert "Error events in streams: 0" in capsys.readouterr().out
