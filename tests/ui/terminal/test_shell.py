"""`ingot chat`, through a pipe and in a terminal, and the files that it saves."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pexpect
import pyte
import pytest

from runtime import Engine, IngotError
from runtime.engine.conversation import Conversation
from tests.conftest import ANSWER, GREEDY, INGOT, PARROT_TEXT, THOUGHT, run
from ui.chat import saved
from ui.chat.models import ModelPool
from ui.chat.session import ChatSession
from ui.terminal import screen
from ui.terminal.shell import chat_file

# Every later version must open this.
VERSION_1 = """{
  "format_version": 1,
  "model": "smollm2_360m",
  "system": "Be brief.",
  "messages": [{"role": "user", "content": "你好 🦙"}, {"role": "assistant", "content": "Hello.\\n"}]
}"""


def chat(build, lines, *options, ending="\r\n"):
    result = run([*INGOT, "chat", build, *options], input=ending.join(lines))
    assert result.returncode == 0, result.stderr
    return result


def turns(path):
    return saved.read(path).turns


def test_turns_are_remembered_and_an_overlong_one_is_survived(llama_build, chats):
    lines = ["\ufeffhi", "", "x" * 600, "a b", "/save both", "/clear", "a b", "/save alone"]
    result = chat(llama_build, lines, "--temperature=0", "--max-tokens=4", "--window=off")

    def answers(*questions):
        conversation = Conversation(Engine(llama_build))
        return [(each, conversation.say(each, GREEDY, max_tokens=4).finish().text) for each in questions]

    both, alone = answers("hi", "a b"), answers("a b")
    assert both[1] != alone[0]
    assert (turns(chats / "both.json"), turns(chats / "alone.json")) == (both, alone)
    assert result.stdout == "".join(text.replace("\r", "\n") + "\n" for _, text in both + alone)
    assert "the model holds 512" in result.stderr


def test_commands(parrot_build, llama_build, chats):
    lines = [
        *["/retry", "/hep", "/set top_p 2", "/set speed 1", "/model lama", "/quantization int8", "/open absent"],
        *["/system Be brief.", "one", '"""/two', "  lines 🦙", '"""', "/edit 9", "/set max-tokens 1", "/retry"],
        *["/save", "/edit 1", "/usr is a path", "/edit", "/usr/bin", "/save ../edited", "/open one", "x" * 200],
        *["/history", "/open", f"/model {llama_build}", "/device", "/builds", "/?", "/save one", "/bye", "unread"],
    ]
    result = chat(parrot_build, lines, "--window=64", ending="\r")
    errors = re.findall("^error: (.*)", result.stderr, re.MULTILINE)
    causes = [
        "empty",
        "no command /hep. Did you mean /help?",
        "from 0 to 1",
        "no setting",
        "Unknown model",
        "is a build",
        "no saved",
        "1 to 2",
    ]
    assert [cause for cause, error in zip(causes, errors, strict=True) if cause not in error] == []
    first = [("one", PARROT_TEXT), ("/two\n  lines 🦙", "ab"), ("x" * 200, "ab")]
    assert saved.read(chats / "one.json") == saved.SavedChat("Be brief.", first, str(llama_build))
    assert turns(chats / "edited.json") == [("/usr/bin", "ab")]
    for told in ("and the window holds 64. It dropped", "1> [evicted] one", "evicted (the first 2 turns)", "tokens/s"):
        assert told in result.stderr


def test_line_editing_and_ctrl_c_in_a_terminal(llama_build, chats):
    options = ["run", str(llama_build), "--temperature=0", "--window=64", "--max-tokens=100000000"]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    terminal = pexpect.spawn(INGOT[0], [*INGOT[1:], *options], env=environment, encoding="utf-8", timeout=60)
    terminal.expect_exact("> ")
    terminal.send("never mind")
    terminal.expect_exact("never mind")
    terminal.sendintr()
    terminal.expect(r"/quit leaves\..*> ")
    terminal.send("bc\x01a\r")  # Ctrl-A goes to the start of the line.
    terminal.expect(r"(?s).{1000}")
    terminal.sendintr()
    terminal.expect(r"\[stopped; .*> ")
    terminal.send("/set max_tokens 3\r")
    terminal.expect(r"seed none, max_tokens 3.*> ")
    for keys in ["\x1b[200~two\rlines\x1b[201~\r", "/edit\r!\r"]:  # A paste, and then an addition to it.
        terminal.send(keys)
        terminal.expect(r"evicted.*\].*> ")
    terminal.send("/save kept\r")
    terminal.expect(r"Saved to .*> ")
    terminal.sendeof()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0
    (question, stopped), second = turns(chats / "kept.json")
    assert (question, second[0]) == ("abc", "two\nlines!")
    engine = Engine(llama_build, window=64)
    whole = Conversation(engine).say("abc", GREEDY, max_tokens=200).finish().text
    assert whole.startswith(stopped[:20])
    assert stopped


def test_markdown_is_drawn_once_however_it_is_cut(monkeypatch, capsys):
    """As a terminal emulator shows it. The code is taller than the screen."""
    for name, value in dict(TERM="xterm", FORCE_COLOR="1", NO_COLOR="", COLUMNS="40", LINES="8").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(screen, "time", SimpleNamespace(monotonic=count(step=0.001).__next__))
    monkeypatch.setattr(screen, "_REDRAW_SECONDS", 0)
    code = [f"x = {number}" for number in range(12)]
    with screen.live_markdown() as write:
        for piece in "**Bold** <b>[red]a\n&#27;[2J\n\n- one\n- two\n\n```python\n{}\n```\nEnd".format("\n".join(code)):
            write(piece)
    terminal = pyte.HistoryScreen(40, 8)
    pyte.Stream(terminal).feed(capsys.readouterr().out.replace("\n", "\r\n"))
    lines = ["".join(line[x].data for x in range(40)) for line in terminal.history.top] + terminal.display
    assert [each.strip() for each in lines if each.strip()] == [
        *["Bold <b>[red]a", "\ufffd[2J", "• one", "• two"],
        *code,
        "End",
    ]
    assert terminal.history.top[0][0].bold


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_format_opens_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "chat.json").write_text(f"\n{VERSION_1}\n\n", encoding=encoding, newline="\r\n")
    assert saved.read(path) == saved.SavedChat("Be brief.", [("你好 🦙", "Hello.\n")], "smollm2_360m")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "chat format 2, not 1. Upgrade"),
        ({"messages": None}, "no list of messages"),
        ({"messages": [{"role": "assistant", "content": "hi"}]}, "message 1 must have the role user"),
        ({"messages": [{"role": "user", "content": " "}]}, "message 1 is empty"),
        ({"system": 5}, "must be text"),
        ({"system": "\ud800"}, "not a saved chat"),
    ],
)
def test_a_bad_chat_is_refused(change, cause):
    with pytest.raises(IngotError, match=cause):
        saved.SavedChat.from_json(json.dumps(json.loads(VERSION_1) | change), "chat.json")


@pytest.mark.parametrize("name", ["../../up", "/etc/x", "..", "a\0b", "🦙" * 200, "<b>"])
def test_any_name_stays_in_the_folder_and_replaces_nothing(chats, name):
    one, two = (saved.SavedChat(None, [(text, "")]) for text in ("one", "two"))
    first, second = (saved.write(each, saved.path_for(name)) for each in (one, two))
    assert sorted(chats.iterdir()) == sorted([first, second])
    assert [saved.read(saved.path_for(each.stem)) for each in (first, second)] == [one, two]
    assert first.stat().st_mode & 0o077 == 0


def opened(build, file, added):
    """A chat that has read the file, and then got one more turn."""
    (chat := ChatSession(ModelPool(str(build), {}, {}))).open(file)
    chat.ensure_loaded().say(added, GREEDY).finish()
    return chat


def questions_by_name(chats):
    return {path.stem: [question for question, _ in turns(path)] for path in chats.iterdir()}


def test_chats_that_grew_from_one_file_are_all_kept(parrot_build, chats):
    file = saved.write(saved.SavedChat(None, [("Start", "Yes")]), chats / "trip.json")
    rivals = [opened(parrot_build, file, each) for each in "ABCD"]
    with ThreadPoolExecutor(4) as pool:
        savings = list(pool.map(ChatSession.save, rivals))
    assert sorted(questions_by_name(chats).values()) == [["Start", each] for each in "ABCD"]
    assert sum("has been changed from elsewhere" in remark for _, remark in savings) == 3
    assert [each.save() for each in rivals] == [(path, "") for path, _ in savings]


def test_a_chat_whose_file_was_deleted_leaves_the_names_new_owner_alone(parrot_build, chats):
    file = saved.write(saved.SavedChat(None, [("Start", "Yes")]), chats / "trip.json")
    chat = opened(parrot_build, file, "More")
    file.unlink()
    saved.write(saved.SavedChat(None, [("Unrelated", "Yes")]), file)
    chat.save()
    assert questions_by_name(chats) == {"trip": ["Unrelated"], "trip (2)": ["Start", "More"]}


@pytest.mark.parametrize("name", ["chat.json", "CHAT.JSON"])
def test_a_name_that_ends_in_json_is_a_path(tmp_path, name):
    assert chat_file(str(tmp_path / name)) == tmp_path / name


def test_a_thought_is_folded_saved_and_turned_off(thinker_build, chats):
    lines = ["one", "/thought", "/think maybe", "/think off", "/set max_tokens 1", "two", "/thought", "/save both"]
    result = chat(thinker_build, lines, "--temperature=0")
    assert result.stdout.startswith(f"{ANSWER}\n")
    assert THOUGHT not in result.stdout
    for told in ("[Thought for 3 words; /thought shows it]", f"\n{THOUGHT}\n", "no setting 'maybe'", "had no thought"):
        assert told in result.stderr
    assert json.loads((chats / "both.json").read_text())["messages"][1]["reasoning_content"] == THOUGHT
    reopened = chat(thinker_build, ["/thought 1", "/save"], "--open=both").stderr
    assert ("1> one\n[Thought for 3 words]\n" in reopened, f"\n{THOUGHT}\n" in reopened) == (True, True)
    assert saved.read(chats / "both.json").thoughts == {0: THOUGHT}
