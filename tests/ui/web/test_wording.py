"""What needs no browser: a page's words for errors, and a message's files."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ui.web import messages
from ui.web.wording import for_page


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("top_p is 2, but must be less.", "“Top-p” is 2, but must be less."),
        ("No such target. Give --target sm_80.", "No such target. Give “Target” sm_80."),
        ("Too long. Shorten it. With --window auto, it fits.", "Too long. Shorten it."),
        ("No device. `ingot devices` lists them.", "No device. The terminal that started Ingot has more advice."),
        ("Unknown model '--x'. Give a folder.",) * 2,
        ('It dropped 5 ("ls --all ... top_p is"), so it sees less.',) * 2,
    ],
)
def test_an_error_has_labels_and_no_options(text, shown):
    assert for_page(text, {"top_p": "Top-p", "target": "Target"}) == shown


PIECES = st.lists(st.sampled_from(['<file name="a">\n', "\n</file>\n\n", "\n", "x", '"'])).map("".join)


@given(st.lists(st.builds(messages.Attachment, st.sampled_from(["a", '<"&>']), PIECES), max_size=3), PIECES)
def test_a_message_loses_nothing_of_its_files(files, text):
    whole = messages.join(files, text)
    assert messages.join(*messages.split(whole)) == whole
    if "</file>" not in "".join([text, *(each.text for each in files)]):
        assert messages.split(whole) == (files, text)
