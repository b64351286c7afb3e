"""The Chat tab: what each event does to a visit."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any
from uuid import uuid4

import gradio as gr

from runtime import IngotError
from ui import markup, saved
from ui.chat import spelled
from ui.chat_layout import ChatLayout
from ui.jobs import Job
from ui.models import Choice
from ui.page import QUIET, Updates, Values
from ui.visit import TURNS_AT_ONCE, Visit, Visits

Handler = Callable[[Visit, Values], Iterator[Updates]]


class ChatTab(ChatLayout):
    def __init__(self, visits: Visits) -> None:
        super().__init__(visits.models)
        self._visits = visits
        self._pickers = [self.model, self.device, self.quantization]
        fields = [self._snapshot, self._box, self._name, self._saved, *self._pickers, *self._settings.values()]
        self._inputs: set[Any] = {*fields, self._tint}
        self._outputs: list[Any] = [self._chat, self._status, self._label, self._saving, *fields]
        for event, handler in [
            (self._box.submit, self._send),
            (self._chat.retry, self._retry),
            (self._chat.clear, self._clear),
            (self._new.click, self._clear),
            (self._load.click, self._load_model),
            (self._save.click, self._save_chat),
            (self._name.submit, self._save_chat),
            (self._open.click, self._open_chat),
            (self._tint.input, self._redraw),
        ]:
            self._on(event, handler)
        self._status.click(self._act, self._snapshot, self._outputs, **QUIET)
        self._box.stop(self._stop, **QUIET)
        self.model.change(self._follow_model, self._pickers, self._pickers[1:], trigger_mode="always_last", **QUIET)
        confirm = "name => name && confirm(`Delete the saved chat “${name}”?`) ? name : null"
        self._delete.click(self._delete_chat, self._saved, [self._saved, self._saving], js=confirm, **QUIET)
        self._saved.focus(lambda: gr.update(choices=saved.names()), None, self._saved, **QUIET)

    def _on(self, event: Callable[..., Any], handler: Handler) -> None:
        def handle(values: Values, request: gr.Request) -> Iterator[Updates]:
            visit = self._visit(request, values[self._snapshot])
            visit.tints = bool(values[self._tint])
            yield from handler(visit, values)

        event(handle, self._inputs, self._outputs, **QUIET)

    def _visit(self, request: gr.Request, snapshot: str | None) -> Visit:
        visit = self._visits.of(request)
        visit.recover(snapshot or "")
        return visit

    def survive_reloads(self, app: gr.Blocks) -> None:
        """A tab keeps its chat in sessionStorage. Its settings too, but only until the server is started again."""
        kept, key = [*self._pickers, *self._settings.values(), self._tint], json.dumps(f"ingot-settings-{uuid4()}")
        settings = f"JSON.parse(sessionStorage.getItem({key})) ?? now"
        recall = f"(...now) => [sessionStorage.getItem('ingot-chat') ?? '', ...({settings})]"
        self._on(app.load(None, kept, [self._snapshot, *kept], js=recall).then, self._arrive)
        store = "(key, text) => { try { sessionStorage.setItem(key, text) } catch { sessionStorage.removeItem(key) } }"
        self._snapshot.change(None, self._snapshot, js=f"text => ({store})('ingot-chat', text)")
        gr.on([each.change for each in kept], None, kept, js=f"(...now) => ({store})({key}, JSON.stringify(now))")

    def fold_settings(self, app: gr.Blocks) -> None:
        app.load(None, None, self._settings_panel, js=f"() => ({json.dumps(gr.update(open=False, elem_classes=[]))})")

    def refresh(self) -> Any:
        return gr.update(choices=self._models.names())

    def _frame(self, visit: Visit) -> Updates:
        return {self._chat: visit.bubbles(), self._status: visit.status(), self._label: visit.label()}

    def _redraw(self, visit: Visit, _: Values) -> Iterator[Updates]:
        yield self._frame(visit)

    def _run(self, visit: Visit, work: Callable[[Job], object], sent: bool = False) -> Iterator[Updates]:
        """A message that was `sent` leaves the box only once it has been accepted."""
        job, last = visit.chatting.start(work), None
        for _ in chain(job.frames(), [None]):
            state = busy, accepted = visit.chatting.is_busy, visit.accepted is job
            updates = self._frame(visit)
            if state != last or not job.is_running:  # The box is left alone otherwise, as the user may be typing.
                updates[self._box] = gr.update(submit_btn=not busy and "Send", stop_btn=busy and "Stop")
                if sent and accepted:
                    updates[self._box]["value"], sent = "", False
                updates[self._snapshot] = visit.chat.contents.to_json()
            last = state
            yield updates

    def _choice(self, values: Values) -> Choice:
        return Choice(*(values[each] or "" for each in self._pickers))

    def _ask(self, visit: Visit, values: Values, question: str, turn: int | None) -> Callable[[Job], None]:
        settings = {name: values[each] for name, each in self._settings.items()}
        settings["seed"] = None if settings["seed"] == -1 else settings["seed"]
        return lambda job: visit.say(job, question, turn, self._choice(values), settings)

    def _send(self, visit: Visit, values: Values) -> Iterator[Updates]:
        return self._run(visit, self._ask(visit, values, values[self._box], visit.editing), sent=True)

    def _retry(self, visit: Visit, values: Values) -> Iterator[Updates]:
        turns = visit.chat.turns
        return self._run(visit, self._ask(visit, values, turns[-1][0] if turns else "", len(turns) - 1))

    def _stop(self, request: gr.Request) -> None:
        self._visits.of(request).chatting.stop()

    def _act(self, snapshot: str | None, request: gr.Request, event: gr.EventData) -> Updates:
        visit = self._visit(request, snapshot)
        if event.action == "earlier":
            visit.shown += TURNS_AT_ONCE
            return self._frame(visit)
        turns = {str(number): number for number in range(len(visit.chat.turns))}
        visit.editing = turn = turns.get(event.value) if event.action == "edit" else None
        return self._frame(visit) | {self._box: "" if turn is None else visit.chat.turns[turn][0]}

    def _clear(self, visit: Visit, _: Values) -> Iterator[Updates]:
        visit.editing = None
        yield from self._run(visit, lambda _: visit.chat.clear())
        yield {self._name: "", self._saving: ""}

    def _load_model(self, visit: Visit, values: Values) -> Iterator[Updates]:
        return self._run(visit, lambda job: visit.load(job, self._choice(values)))

    def _arrive(self, visit: Visit, values: Values) -> Iterator[Updates]:
        system = {} if visit.chat.system is None else {self._settings["system"]: spelled(visit.chat.system)}
        yield system | {self._saved: gr.update(choices=saved.names()), self.model: self.refresh()}
        if not visit.chatting.job:  # Else a quick user has sent a message already.
            is_loaded = bool(self._models.loaded(choice := self._choice(values)))
            yield from self._run(visit, lambda job: visit.load(job, choice) if is_loaded else None)

    def _follow_model(self, model: str | None, device: str, quantization: str) -> tuple[Any, Any]:
        """A build shows its own device and quantization. What is wrong with a choice is told when it is loaded."""
        if model and self._models.built(model):
            with suppress(IngotError):
                fixed = self._models.settle(Choice(model, device, quantization))
                return fixed.device, gr.update(value=fixed.quantization, interactive=False)
        return gr.skip(), gr.update(interactive=True)

    def _save_chat(self, visit: Visit, values: Values) -> Iterator[Updates]:
        try:
            name = values[self._name].strip()
            name = visit.chat.save(saved.place(name) if name else None).stem
        except IngotError as error:
            yield {self._saving: markup.note(str(error), "error")}
        else:
            listed = gr.update(choices=saved.names(), value=name)
            yield {self._name: name, self._saved: listed, self._saving: markup.note(f"Saved as “{name}”.")}

    def _open_chat(self, visit: Visit, values: Values) -> Iterator[Updates]:
        try:
            if not (name := values[self._saved]):
                raise IngotError("Pick a saved chat first.")
            contents = saved.read(file := saved.place(name))
        except IngotError as error:
            yield {self._saving: markup.note(str(error), "error")}
        else:
            visit.editing = None
            yield {self._settings["system"]: spelled(contents.system), self._name: file.stem, self._saving: ""}
            yield from self._run(visit, lambda _: visit.chat.restore(contents, file))

    def _delete_chat(self, name: str | None) -> tuple[Any, Any]:
        if name not in saved.names():
            return gr.skip(), gr.skip()
        try:
            saved.place(name).unlink()
        except OSError as error:
            return gr.skip(), markup.note(f"Cannot delete {error.filename}: {error.strerror}.", "error")
        return gr.update(choices=saved.names(), value=None), markup.note(f"Deleted “{name}”.")
