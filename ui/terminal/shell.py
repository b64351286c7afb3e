"""`ingot chat`: the chat in a terminal."""

import io
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import fields, replace
from importlib import import_module
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from runtime import IngotError, Reply, Sampling, Thinking
from runtime.system.advice import did_you_mean
from runtime.system.files import user_path
from runtime.text.thoughts import EFFORTS
from ui.chat import offers, saved, status
from ui.chat.session import ChatSession, parse_system_prompt, system_prompt_text
from ui.terminal import inventory
from ui.terminal.output import printable, tell

# Windows has none, as its console edits lines by itself.
readline: Any = import_module("readline") if find_spec("readline") else None

_FENCE = '"""'
_ALIASES = {"?": "help", "bye": "quit", "exit": "quit", "load": "model"}
_KEYS = f"Ctrl-C stops a reply, and Ctrl-D leaves. Put {_FENCE} around a message of several lines."


def chat_file(name: str) -> Path:
    return user_path(name).absolute() if name.lower().endswith(".json") else saved.path_for(name)


class Shell:
    def __init__(self, chat: ChatSession, sampling: Sampling, thinking: Thinking, **limits: Any) -> None:
        self._chat, self._sampling, self._thinking, self._limits = chat, sampling, thinking, limits
        self._commands: dict[str, tuple[str, str, Callable[[str], None]]] = {
            "retry": ("", "Answer the last message again", self._retry),
            "edit": ("[N]", "Change your last message, or message N, and go on from there", self._edit),
            "clear": ("", "Start a new chat", lambda _: chat.clear()),
            "history": ("", "Show the chat, and what has been evicted", self._history),
            "system": ("[TEXT]", "Show or set the system prompt, or give default or none", self._system),
            "set": ("[NAME VALUE]", "Show or change the sampling settings; default is the model's own", self._set),
            "think": ("[on|off|EFFORT]", "Show or set whether the model thinks; default is its own way", self._think),
            "thought": ("[N]", "Show the thought before the last answer, or before answer N", self._thought),
            "save": ("[NAME]", "Save the chat under a name, or to a path that ends in .json", self._save),
            "open": ("[NAME]", "List the saved chats, or reopen one", self._open),
            "model": ("[MODEL]", "List the models, or go on with another", self._model),
            "device": ("[DEVICE]", "List the devices, or go on with another", self._device),
            "quantization": ("auto|int4|int8|none", "Go on with other weights", lambda to: self._use(quantization=to)),
            "builds": ("", "List the cached builds", lambda _: inventory.print_builds(chat.models.artifacts)),
            "help": ("", "Show this list, as /? does", self._help),
            "quit": ("", "Leave, as /bye does", lambda _: sys.exit()),
        }

    def run(self) -> None:
        if isinstance(sys.stdin, io.TextIOWrapper):  # A byte that is no text spoils its line, not the chat.
            encoding = None if sys.stdin.isatty() else "utf-8-sig"
            sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
        if readline and sys.stdin.isatty() and "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines stay one message.
        self._chat.ensure_loaded().check(self._chat.system)
        tell(f"{self._chat.label}\n/help lists the commands. {_KEYS}")
        if self._chat.turns:
            self._history("")
        while True:
            try:
                self._handle(_read_line("> "))
            except EOFError:
                if sys.stdin.isatty():
                    tell("")
                return
            except BrokenPipeError:
                raise
            except (IngotError, OSError) as error:
                tell(f"error: {error}")
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                tell("\nCtrl-D or /quit leaves.")

    def _handle(self, line: str) -> None:
        if command := re.fullmatch(r"/([a-z]+|\?)(?:\s+(.*))?", line.strip(), re.DOTALL):
            name, argument = command.groups("")
            name = _ALIASES.get(name, name)
            if name not in self._commands:
                close = did_you_mean(name, (f"/{each}" for each in [*self._commands, *_ALIASES]))
                raise IngotError(f"There is no command /{name}.{close} See /help, or put {_FENCE} around a message.")
            *_, handler = self._commands[name]
            handler(argument)
        elif message := _finish_message(line):
            self._send(message)

    def _send(self, text: str, turn: int | None = None) -> None:
        conversation = self._chat.ensure_loaded()
        reply = conversation.say(text, self._sampling, turn=turn, thinking=self._thinking, **self._limits)
        with _interrupts() as stop, closing(reply):
            if reply.notice:
                tell(f"warning: {reply.notice}")
            pieces = reply.pieces()
            first = _first_piece(reply, pieces, stop)
            with _reply_writer() as write:
                for piece in chain([first], () if stop.is_set() else pieces):
                    write(printable(piece))
                    if stop.is_set():
                        break
        stopped = "" if reply.finish_reason else "stopped; "
        tell(f"[{stopped}{status.speed(reply)}; {status.CacheUsage.of(conversation)}]", faint=True)

    def _turn(self, number: str) -> int:
        if not (count := len(self._chat.turns)):
            raise IngotError("The chat is empty. Send a message first.")
        if number and number not in map(str, range(1, count + 1)):
            raise IngotError(f"There is no message {number!r}. Give a number from 1 to {count}; /history shows them.")
        return int(number or count) - 1

    def _retry(self, _: str) -> None:
        turn = self._turn("")
        self._send(self._chat.turns[turn][0], turn)

    def _edit(self, number: str) -> None:
        turn = self._turn(number)
        if message := _finish_message(_read_line(f"edit {turn + 1}> ", self._chat.turns[turn][0])):
            self._send(message, turn)

    def _history(self, _: str) -> None:
        conversation = self._chat.ensure_loaded()
        texts = (text for turn in conversation.turns for text in turn)
        for number, (text, share) in enumerate(zip(texts, conversation.kept(), strict=True)):
            prompt = "" if number % 2 else f"{number // 2 + 1}> "
            label = status.eviction_label(share)
            if number % 2 and (thought := conversation.thoughts.get(number // 2)):
                tell(f"[{status.thought_label(thought)}]", faint=True)
            tell(f"{prompt}[{label}] {text}" if label else prompt + text, faint=not share)

    def _system(self, text: str) -> None:
        if text:
            system = parse_system_prompt(_finish_message(text))
            self._chat.ensure_loaded().check(system)
            self._chat.system = system
        tell(f"System prompt: {system_prompt_text(self._chat.system) or 'default'}")

    def _set(self, text: str) -> None:
        if text:
            name, _, value = text.partition(" ")
            if name == "system":  # This and `parameter` are Ollama's.
                return self._system(value.strip())
            if name == "parameter":
                name, _, value = value.strip().partition(" ")
            self._change_setting(name.lstrip("-").replace("-", "_"), _number(value.strip()))
        effective = self._sampling.resolve(self._chat.ensure_loaded().sampling_defaults)
        settings = effective._asdict() | {"max_tokens": self._limits.get("max_tokens")}
        tell(", ".join(f"{name} {str(value).lower()}" for name, value in settings.items()))

    def _change_setting(self, name: str, value: Any) -> None:
        names = [*(each.name for each in fields(Sampling)), "max_tokens"]
        if name not in names:
            raise IngotError(f"There is no setting {name!r}. The settings are {', '.join(names)}.")
        if name != "max_tokens":
            self._sampling = replace(self._sampling, **{name: value})
        elif value is None or (isinstance(value, int) and value >= 1):
            self._limits[name] = value
        else:
            raise IngotError(f"max_tokens is {value!r}, but must be a whole number, at least 1, or none.")

    def _think(self, setting: str) -> None:
        switches = {"on": True, "off": False, "default": None}
        if setting and setting not in (*switches, *EFFORTS):
            raise IngotError(f"There is no setting {setting!r}. Give on, off, default, or an effort such as low.")
        if setting:
            effort = None if setting in switches else setting
            self._thinking = Thinking.of_effort(effort, switches.get(setting), self._thinking.budget or None)
        state = next(name for name, value in switches.items() if value is self._thinking.is_on)
        tell(f"Thinking: {self._thinking.effort or state}")

    def _thought(self, number: str) -> None:
        tell(self._chat.thoughts.get(self._turn(number), "That answer had no thought."))

    def _save(self, name: str) -> None:
        self._turn("")  # Refuses an empty chat.
        file, remark = self._chat.save(chat_file(name) if name else None)
        if remark:
            tell(remark)
        tell(f"Saved to {file}")

    def _open(self, name: str) -> None:
        if name:
            self._chat.open(chat_file(name))
            self._history("")
        else:
            tell("\n".join(saved.names()) or "There are no saved chats.")

    def _model(self, name: str) -> None:
        self._use(model=name) if name else tell("\n".join(f"{each.name:32} {each.remark}" for each in self._offers()))

    def _offers(self) -> list[offers.Offer]:
        built = self._chat.models.built()
        return built + offers.unbuilt([each.name for each in built])

    def _device(self, name: str) -> None:
        self._use(device=name) if name else inventory.print_devices()

    def _use(self, **change: str) -> None:
        wanted = self._chat.models.changed(self._chat.choice, **change)
        if "model" not in change and self._chat.models.fixed_build(wanted.model):
            raise IngotError(f"{wanted.model} is a build, which fixes that. Name its model with /model first.")
        engine = self._chat.ensure_loaded(wanted, reload=True).engine
        tell(self._chat.label)
        tell(str(engine.limits), faint=True)

    def _help(self, _: str) -> None:
        lines = [f"{f'/{name} {usage}':30}{help_text}" for name, (usage, help_text, _) in self._commands.items()]
        tell("\n".join([*lines, _KEYS]))


def _read_line(prompt: str, initial: str = "") -> str:
    if readline:
        readline.set_startup_hook(lambda: readline.insert_text(printable(initial)))
    return input(prompt if sys.stdin.isatty() else "")


def _finish_message(line: str) -> str:
    """Return the message that starts with this line, reading more lines if it opens a fence."""
    if not (text := line.lstrip()).startswith(_FENCE):
        return text.rstrip()
    text = text.removeprefix(_FENCE)
    with suppress(EOFError):
        while not text.rstrip().endswith(_FENCE):
            text += "\n" + _read_line("... ")
    return text.rstrip().removesuffix(_FENCE).rstrip().lstrip("\n")


def _number(text: str) -> Any:
    """Parse a setting's value. What is no number stays text, for the setting to refuse."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return None if text in ("none", "default") else text


def _first_piece(reply: Reply, pieces: Iterator[str], stop: threading.Event) -> str:
    """Read a reply up to the start of its answer. Any thought is folded into one line."""
    piece, is_live = "", sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    for piece in pieces:
        if piece or stop.is_set():
            break
        if is_live and reply.is_thinking:
            print(f"\rThinking: {reply.reasoning_tokens:,} tokens", end="", file=sys.stderr, flush=True)
    if is_live and reply.answer_start:
        print("\r\x1b[K", end="", file=sys.stderr)
    if reply.reasoning_content:
        tell(f"[{status.thought_label(reply.reasoning_content)}; /thought shows it]", faint=True)
    return piece


def _reply_writer() -> AbstractContextManager[Callable[[str], None]]:
    with suppress(ImportError):  # A machine that only runs builds may lack rich.
        if sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not os.environ.get("NO_COLOR"):
            from ui.terminal import screen

            return screen.live_markdown()
    return _plain_writer()


@contextmanager
def _plain_writer() -> Iterator[Callable[[str], None]]:
    yield lambda piece: print(piece, end="", flush=True)
    print(flush=True)


@contextmanager
def _interrupts() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C only sets, so that a reply stops between steps with all that it has shown."""
    stop = threading.Event()
    before = signal.signal(signal.SIGINT, lambda *_: stop.set())
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, before)
