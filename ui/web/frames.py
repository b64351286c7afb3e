"""Draws the workspace for a page, as named parts. `page.js` puts each in its place."""

import json
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from aot.cache import names, upkeep
from runtime import IngotError, Sampling
from runtime.placement.choice import parse_device
from runtime.system.disk import readable_size
from ui.chat import offers, saved, status
from ui.chat.offers import Offer
from ui.terminal import inventory
from ui.web import comparison, markup, messages, settings
from ui.web.actions import BUILD_LABELS
from ui.web.jobs import Build
from ui.web.open_chat import OpenChat
from ui.web.workspace import Workspace

Parts = dict[str, str]  # `#ID` has an element's HTML, `=NAME` a field's value and `message N` a message.
_T = TypeVar("_T")
_TURNS_AT_ONCE, _CHATS_AT_ONCE = 30, 100  # A page with hundreds of turns falls behind a reply.
_STALE_SECONDS = 1  # For what is read from the disk. Reading it at every redraw would take cores from the model.


class View(BaseModel):
    """What one page looks at."""

    tab: str = "chat"
    search: str = Field("", max_length=1000)
    more_turns: int = 0  # How often the user has asked for them.
    more_chats: int = 0


class Frames:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._models = workspace, workspace.models
        self._read: dict[Hashable, tuple[float, Any]] = {}
        self._offered: dict[Hashable, str] = {}  # Each page may have another model,
        self._offered_from: Hashable = None  # and all have the same to pick from.

    def of(self, chat: OpenChat, view: View, is_fresh: bool) -> Parts:
        """`is_fresh` tells that the user has just changed something, which may be on the disk."""
        now, workspace = time.monotonic(), self._workspace
        self._read = {key: each for key, each in self._read.items() if not is_fresh and now - each[0] < _STALE_SECONDS}
        builds, is_busy, is_comparing = workspace.builds.shown(), chat.is_busy, workspace.comparison.is_busy
        flags = {
            "busy": is_busy,
            "comparing": is_comparing,
            "building": any(each.is_running for each in workspace.builds.all()),
            "editing": chat.editing is not None,
            "rewritten": chat.editing is not None and chat.edited != chat.session.turns[chat.editing][0],
            "loaded": bool(chat.session.conversation),
            "picked": chat.choice != chat.session.choice,
            "fixed": chat.is_fixed,
            "unsaved": chat.is_temporary and not chat.is_empty,
        }
        parts = {"flags": json.dumps(flags), "#jobs": "".join(map(_build_line, builds))}
        parts |= _messages(chat, view, is_busy) | _fields(chat) | {"#status": _status(chat), "#label": _label(chat)}
        parts |= {"#chats": self._chats(chat, view), "#model": self._model_options(chat)}
        if view.tab == "compare":
            parts |= self._comparison()
        if view.tab == "builds":
            parts |= {f"=build.{name}": workspace.build_form.get(name, "") for name in BUILD_LABELS}
            parts["#builds"] = self._recently(("builds", flags["building"]), self._builds)
        return parts

    def _recently(self, key: Hashable, read: Callable[[], _T]) -> _T:
        if key not in self._read:
            self._read[key] = time.monotonic(), read()
        return self._read[key][1]

    def _chats(self, chat: OpenChat, view: View) -> str:
        def read() -> list[str]:
            return saved.search(view.search, saved.names()) if view.search.strip() else saved.names()

        found, most = self._recently(("chats", view.search, chat.name), read), _CHATS_AT_ONCE * (1 + view.more_chats)
        busy = {each.name for each in self._workspace.chats.values() if each.is_busy}
        lines = "".join(markup.chat_line(name, name == chat.name, name in busy) for name in found[:most])
        more = markup.button(f"Show more ({len(found) - most:,})", "more-chats") if len(found) > most else ""
        absent = "No chat has those words." if view.search.strip() else "Chats are kept here as you go."
        return f"<ul>{lines}</ul>{more}" if lines else markup.note(absent)

    def _model_options(self, chat: OpenChat) -> str:
        in_use = chat.session.choice.model if chat.session.conversation else None
        recent = tuple(self._workspace.memory.recent)
        built = self._recently("cache", lambda: upkeep.state(self._models.artifacts))
        sources = (recent, built, time.monotonic() // 30)  # Maps and Ollama's models change too.
        if sources != self._offered_from:
            self._offered, self._offered_from = {}, sources
        if (key := (in_use, chat.choice)) not in self._offered:
            self._offered[key] = self._offers(in_use, chat, recent)
        return self._offered[key]

    def _offers(self, in_use: str | None, chat: OpenChat, recent: tuple[str, ...]) -> str:
        """List each model once: the one in use, recent ones, built ones, Ollama's, and then those of the model map."""
        built: list[Offer] = []
        others: list[Offer] = []
        with suppress(IngotError):  # A load tells what is wrong with a map, or with the device.
            built = self._models.built()
            others = offers.unbuilt([each.name for each in built], parse_device(chat.choice.device))
        known, shown = {each.name: each for each in (*others, *built)}, set[str]()

        def options(models: list[str]) -> list[tuple[str, str]]:
            found = []
            for model in models:
                offer = known.get(model) or self._models.offer_for(model)
                if not {model, offer.name} & shown or model == chat.choice.model not in shown:
                    shown.update([model, offer.name])
                    found.append((model, " · ".join(filter(None, [offer.name, offer.remark]))))
            return found

        groups = {
            "In use": [in_use] if in_use else [],
            "Picked": [each for each in (chat.choice.model, self._models.first.model) if each not in (*recent, *known)],
            "Recent": [*recent],
            "Built": [each.name for each in built],
            "In Ollama": [each.name for each in others if each.origin == offers.OLLAMA],
            "Not built yet": [each.name for each in others],
        }
        return "".join(markup.option_group(label, options(models)) for label, models in groups.items())

    def _comparison(self) -> Parts:
        state = self._workspace.comparison
        fields = {name: state.fields.get(name, "") for name in comparison.LABELS} | state.ticks
        columns = "".join(markup.column(*each) for each in state.answers)
        own = ", ".join(f"{each:g}" for each in state.own_temperatures())
        return {f"=compare.{name}": value for name, value in fields.items()} | {
            "#answers": f'{markup.progress(state.job)}<div class="columns">{columns}</div>',
            "?compare.temperature": f"Each one's own: {own}".removesuffix(": "),
        }

    def _builds(self) -> str:
        artifacts, named = self._models.artifacts, {}
        with suppress(IngotError):
            named = {each.folder: each.name for each in names.listed(artifacts)}
        rows = [_build_row(each, named.get(each.folder, each.name)) for each in upkeep.builds(artifacts)]
        total = readable_size(upkeep.total_size(artifacts))
        summary = markup.note(f"{artifacts} holds {total}. Builds share files, and each is counted once.")
        return (markup.table(inventory.BUILD_HEADINGS, rows) if rows else markup.note("No builds yet.")) + summary


def _build_row(build: upkeep.CachedBuild, name: str) -> tuple[list[str], str]:
    remove = markup.button("Remove", "remove", build.name, confirm=f"Remove {name}?")
    can_chat = bool(build.manifest and build.manifest.text.chat_template)
    return inventory.build_cells(build, name), (markup.button("Chat", "pick", name) if can_chat else "") + remove


def _build_line(build: Build) -> str:
    if build.is_running:
        text, label = f"Building {build.model}", "Cancel the build"
    elif build.was_stopped:
        text, label = f"The build of {build.model} was cancelled. Its finished parts are kept.", "Dismiss"
    else:
        text, label = f"{build.model} could not be built." if build.error else f"Built {build.model}.", "Dismiss"
    heading = f'<div class="row">{markup.note(text, "title")}{markup.button(label, "dismiss", build.id)}</div>'
    return f"<div>{heading}{markup.progress(build)}</div>"


def _messages(chat: OpenChat, view: View, is_busy: bool) -> Parts:
    session, sending = chat.session, chat.sending
    conversation, replaced = session.conversation, sending.turn if sending else chat.editing
    kept = conversation.kept() if conversation else []  # The share of each message that is still in the cache.
    tints = conversation.drafted() if conversation and chat.settings.get("tint") else []
    texts = [text for turn in session.turns for text in turn]
    thoughts, reply = session.thoughts, conversation and conversation.reply
    hidden = max(0, len(texts) // 2 - _TURNS_AT_ONCE * (1 + max(view.more_turns, 0)))
    parts = {"message -1": markup.button(f"Show earlier turns ({hidden:,})", "more-turns")} if hidden else {}
    for number, text in enumerate(texts[2 * hidden :], 2 * hidden):
        mark = status.eviction_label(kept[number]) if number < len(kept) else ""
        if replaced is not None and number >= 2 * replaced:
            mark = "to be replaced"
        spans = tuple(tints[number // 2]) if number % 2 and number // 2 < len(tints) else ()
        thought, is_last = thoughts.get(number // 2, "") if number % 2 else "", number == len(texts) - 1
        if is_last and is_busy and reply and not (reply.finish_reason or reply.request.is_finished):
            html = markup.bubble(number, text or "…", mark, spans, thought, is_thinking=reply.is_thinking)
        else:
            html = markup.finished_bubble(number, text, mark, spans, thought, can_retry=is_last and not is_busy)
        parts[f"message {number}"] = html
    if sending and sending.message.strip():
        parts[f"message {len(texts)}"] = markup.finished_bubble(len(texts), sending.message, "waiting", ())
    return parts


def _fields(chat: OpenChat) -> Parts:
    conversation = chat.session.conversation
    defaults = Sampling().resolve(conversation.sampling_defaults if conversation else {})
    fields = {
        **{name: chat.settings.get(name, "") for name in settings.NAMES},
        **{name: messages.split(getattr(chat, name))[1] for name in ("draft", "edited")},
        **vars(chat.choice),
        "system": chat.typed_system,
        "temporary": "on" * chat.is_temporary,
    }
    files = "".join(markup.file_chip(at, each) for at, each in enumerate(chat.composed[0]))
    hints = {f"?{name}": f"{getattr(defaults, name):g}" for name in settings.SLIDERS}
    return {f"={name}": value for name, value in fields.items()} | hints | {"#files": files}


def _status(chat: OpenChat) -> str:
    job, conversation = chat.job, chat.session.conversation
    parts = [markup.note(each, "warning") for each in (chat.file_warning, chat.file_remark) if each]
    parts.append(markup.progress(job))
    if chat.editing is not None:
        text = f"Editing message {chat.editing + 1}. Sending replaces it and all after it."
        parts.append(f'<div class="row">{markup.note(text)}{markup.button("Cancel", "edit")}</div>')
    remarks = ["stopped"] if job and job.was_stopped else []
    if conversation and conversation.reply:
        remarks.append(status.speed(conversation.reply, chat.timer))
    elif conversation and conversation.turns:
        remarks.append("The next message reads this chat into the cache")
    gauge = markup.gauge(status.CacheUsage.of(conversation)) if conversation else ""
    return "".join([*parts, f'<div class="meters">{gauge}{markup.note(", ".join(filter(None, remarks)))}</div>'])


def _label(chat: OpenChat) -> str:
    if label := chat.session.label:
        return markup.note(f"Loaded: {label}")
    return markup.note("Not loaded yet. The first message downloads and builds the model if need be.")
