"""The Chat tab: what each event does to a visit."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from uuid import uuid4

import gradio as gr

from runtime import IngotError
from ui.chat import saved
from ui.chat.models import Choice
from ui.chat.session import spelled
from ui.web import markup
from ui.web.chat_layout import ChatLayout
from ui.web.jobs import Job
from ui.web.page import QUIET, Updates, Values, script
from ui.web.page_state import TURNS_AT_ONCE, Visit, Visits
from ui.web.sampling_sliders import defaults_text

Handler = Callable[[Visit, Values], Iterator[Updates]]


class ChatTab(ChatLayout):
    def __init__(self, visits: Visits) -> None:
        super().__init__(visits.models)
        self._visits = visits
        self._pickers = [self.model, self.device, self.quantization]
        self._settings = [self._system, *self._sampling.chosen.values(), self._max_tokens, self._seed, self._tint]
        fields = [self._snapshot, self._box, self._name, self._saved, self._system, *self._pickers]
        self._inputs: set[Any] = {*fields, *self._settings}
        shown = [self._chat, self._status, self._label, self._saving, self._sampling.defaults]
        self._outputs: list[Any] = [*shown, *fields]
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
        picked = [self.model.change, self.device.change]
        gr.on(picked, self._follow_model, self._pickers, self._pickers[1:], trigger_mode="always_last", **QUIET)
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
        """A tab keeps its chat and settings in sessionStorage. Its pickers too, until the server is started again."""
        groups: dict[str, list[Any]] = {"ingot-settings": self._settings, f"ingot-pickers-{uuid4()}": self._pickers}
        kept = [each for group in groups.values() for each in group]
        sizes = json.dumps({key: len(group) for key, group in groups.items()})
        recall = f"""(...now) => [
            sessionStorage.getItem("ingot-chat") ?? "",
            ...Object.entries({sizes}).flatMap(([key, size]) => {{
                const usual = now.splice(0, size), stored = JSON.parse(sessionStorage.getItem(key));
                return stored?.length === size ? stored : usual;
            }}),
        ]"""
        self._on(app.load(None, kept, [self._snapshot, *kept], js=recall).then, self._arrive)
        store = script("store.js")
        self._snapshot.change(None, self._snapshot, js=f"text => ({store})('ingot-chat', text)")
        for key, group in groups.items():
            changes = [each.change for each in group]
            gr.on(changes, None, group, js=f"(...now) => ({store})('{key}', JSON.stringify(now))")

    def fold_settings(self, app: gr.Blocks) -> None:
        app.load(None, None, self._settings_panel, js=f"() => ({json.dumps(gr.update(open=False, elem_classes=[]))})")

    def refresh(self) -> Any:
        return gr.update(choices=self._models.names())

    def _frame(self, visit: Visit) -> Updates:
        frame = {self._chat: visit.bubbles(), self._status: visit.status(), self._label: visit.label()}
        conversation = visit.chat.conversation
        return frame | {self._sampling.defaults: defaults_text(conversation.sampling_defaults if conversation else {})}

    def _redraw(self, visit: Visit, _: Values) -> Iterator[Updates]:
        return self._draw(visit)

    def _run(self, visit: Visit, work: Callable[[Job], object], sent: bool = False) -> Iterator[Updates]:
        job = visit.chatting.start(work)
        yield from self._draw(visit, job, sent)

    def _draw(self, visit: Visit, job: Job | None = None, sent: bool = False) -> Iterator[Updates]:
        """Draw the chat while a job runs. A message that was `sent` leaves the box only once it has been accepted.

        Events overlap, as New chat does with a reply, and the page shows whichever frame came last. So an event ends
        only on a frame that was still true after it had been sent.
        """
        drawn = None

        def frame() -> Updates:
            nonlocal drawn, sent
            stage = visit.stage()
            updates = self._frame(visit)
            if stage != drawn:  # The box is left alone otherwise, as the user may be typing.
                updates[self._box] = gr.update(
                    submit_btn=not stage.is_busy and "Send", stop_btn=stage.is_busy and "Stop"
                )
                if sent and stage.accepted is job:
                    updates[self._box]["value"], sent = "", False
                updates[self._snapshot] = visit.chat.contents.to_json()
            drawn = stage
            return updates

        for _ in job.frames() if job else ():
            yield frame()
        while visit.stage() != drawn:
            yield frame()
        yield {self._chat: gr.skip()}  # Gradio sends an event's last output once more when the event ends.

    def _choice(self, values: Values) -> Choice:
        return Choice(*(values[each] or "" for each in self._pickers))

    def _ask(self, visit: Visit, values: Values, question: str, turn: int | None) -> Callable[[Job], None]:
        system, seed = values[self._system] or "", values[self._seed]
        settings = self._sampling.named(values) | {"seed": None if seed == -1 else seed}
        max_tokens = values[self._max_tokens] or None
        return lambda job: visit.say(job, question, turn, self._choice(values), system, settings, max_tokens)

    def _send(self, visit: Visit, values: Values) -> Iterator[Updates]:
        return self._run(visit, self._ask(visit, values, values[self._box], visit.editing), sent=True)

    def _retry(self, visit: Visit, values: Values) -> Iterator[Updates]:
        turns = visit.chat.turns
        return self._run(visit, self._ask(visit, values, turns[-1][0] if turns else "", len(turns) - 1))

    def _stop(self, request: gr.Request) -> None:
        self._visits.of(request).chatting.stop()

    def _act(self, snapshot: str | None, request: gr.Request, event: gr.EventData) -> Iterator[Updates]:
        visit = self._visit(request, snapshot)
        if event.action == "earlier":
            visit.shown += TURNS_AT_ONCE
        else:
            turns = {str(number): question for number, (question, _) in enumerate(visit.chat.turns)}
            question = turns.get(event.value) if event.action == "edit" else None
            visit.editing = None if question is None else int(event.value)
            yield {self._box: question or ""}
        yield from self._draw(visit)

    def _clear(self, visit: Visit, _: Values) -> Iterator[Updates]:
        visit.editing = None
        yield {self._name: "", self._saving: ""}
        yield from self._run(visit, lambda _: visit.chat.clear())

    def _load_model(self, visit: Visit, values: Values) -> Iterator[Updates]:
        return self._run(visit, lambda job: visit.load(job, self._choice(values), afresh=True))

    def _arrive(self, visit: Visit, values: Values) -> Iterator[Updates]:
        yield {self._saved: gr.update(choices=saved.names()), self.model: self.refresh()}
        if not visit.chatting.job:  # Else a quick user has sent a message already.
            yield from self._run(visit, lambda _: visit.chat.resume(self._choice(values)))

    def _follow_model(self, model: str | None, device: str, quantization: str) -> tuple[Any, Any]:
        """A build shows its own device and quantization. What is wrong with a choice is told when it is loaded."""
        if model and self._models.built(model.strip()):
            with suppress(IngotError):
                fixed = self._models.settle(Choice(model, device, quantization))
                if fixed.device != device:
                    gr.Info(f"This build runs on {fixed.device}. For another device, pick the model itself.")
                return fixed.device, gr.update(value=fixed.quantization, interactive=False)
        return gr.skip(), gr.update(interactive=True)

    def _save_chat(self, visit: Visit, values: Values) -> Iterator[Updates]:
        try:
            name = values[self._name].strip()
            visit.chat.take_system_field(values[self._system] or "")
            file, remark = visit.chat.save(saved.place(name) if name else None)
        except IngotError as error:
            yield {self._saving: markup.note(str(error), "error")}
        else:
            listed = gr.update(choices=saved.names(), value=file.stem)
            told = markup.note(f"Saved as “{file.stem}”. {remark}".strip(), "warning" if remark else "note")
            yield {self._name: file.stem, self._saved: listed, self._saving: told}

    def _open_chat(self, visit: Visit, values: Values) -> Iterator[Updates]:
        try:
            if not (name := values[self._saved]):
                raise IngotError("Pick a saved chat first.")
            contents = saved.read(file := saved.place(name))
        except IngotError as error:
            yield {self._saving: markup.note(str(error), "error")}
        else:
            visit.editing = None
            job = visit.chatting.start(lambda _: visit.chat.restore(contents, file))
            yield {self._system: spelled(contents.system), self._name: file.stem, self._saving: ""}
            yield from self._draw(visit, job)

    def _delete_chat(self, name: str | None) -> tuple[Any, Any]:
        if name not in saved.names():
            return gr.skip(), gr.skip()
        try:
            saved.place(name).unlink()
        except OSError as error:
            return gr.skip(), markup.note(f"Cannot delete {error.filename}: {error.strerror}.", "error")
        return gr.update(choices=saved.names(), value=None), markup.note(f"Deleted “{name}”.")
