"""Bytes become text by their byte-order mark, or else as strict UTF-8."""

import codecs

import pytest

from runtime import IngotError
from runtime.files import decode_text, read_text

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
