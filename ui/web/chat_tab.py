"""The Chat tab: what each event does to a page's state."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from uuid import uuid4

import gradio as gr

from runtime import IngotError, Sampling
from ui.chat import saved
from ui.chat.models import ModelChoice
from ui.chat.session import system_prompt_text
from ui.web import markup
from ui.web.chat_layout import THINKING, ChatLayout, defaults_text
from ui.web.jobs import PageJob
from ui.web.page import QUIET, Updates, Values, asset, box_buttons
from ui.web.page_state import TURNS_AT_ONCE, PageState, PageStates, check_message

Handler = Callable[[PageState, Values], Iterator[Updates]]


class ChatTab(ChatLayout):
    def __init__(self, pages: PageStates) -> None:
        super().__init__(pages.models)
        self._pages = pages
        self._pickers = [self.model, self.device, self.quantization]
        self._settings = [self._system, *self._sampling.chosen.values(), self._max_tokens, self._seed, self._tint]
        self._settings.append(self._thinking)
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
            (self._tint.input, lambda state, _: self._draw(state)),
        ]:
            self._on(event, handler)
        self._status.click(self._on_action, self._snapshot, self._outputs, **QUIET)
        self._box.stop(self._stop, **QUIET)
        picked = [self.model.change, self.device.change]
        gr.on(picked, self._follow_model, self._pickers, self._pickers[1:], trigger_mode="always_last", **QUIET)
        confirm = "name => name && confirm(`Delete the saved chat “${name}”?`) ? name : null"
        self._delete.click(self._delete_chat, self._saved, [self._saved, self._saving], js=confirm, **QUIET)
        self._saved.focus(lambda: gr.update(choices=saved.names()), None, self._saved, **QUIET)

    def _on(self, event: Callable[..., Any], handler: Handler) -> None:
        def handle(values: Values, request: gr.Request) -> Iterator[Updates]:
            state = self._state(request, values[self._snapshot])
            state.tints = bool(values[self._tint])
            yield from handler(state, values)

        event(handle, self._inputs, self._outputs, **QUIET)

    def _state(self, request: gr.Request, snapshot: str | None) -> PageState:
        state = self._pages.of(request)
        state.recover(snapshot or "")
        return state

    def survive_reloads(self, app: gr.Blocks) -> None:
        """Keep a tab's chat and settings in sessionStorage, and its pickers too until the server is started again."""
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
        self._on(app.load(None, kept, [self._snapshot, *kept], js=recall).then, self._on_page_load)
        store = asset("store.js")
        self._snapshot.change(None, self._snapshot, js=f"text => ({store})('ingot-chat', text)")
        for key, group in groups.items():
            changes = [each.change for each in group]
            gr.on(changes, None, group, js=f"(...now) => ({store})('{key}', JSON.stringify(now))")

    def fold_settings(self, app: gr.Blocks) -> None:
        app.load(None, None, self._settings_panel, js=f"() => ({json.dumps(gr.update(open=False, elem_classes=[]))})")

    def refresh(self) -> Any:
        return gr.update(choices=self._models.names())

    def _frame(self, state: PageState) -> Updates:
        frame = {self._chat: state.bubbles(), self._status: state.status(), self._label: state.label()}
        conversation = state.chat.conversation
        return frame | {self._sampling.defaults: defaults_text(conversation.sampling_defaults if conversation else {})}

    def _run(self, state: PageState, work: Callable[[PageJob], object], sent: bool = False) -> Iterator[Updates]:
        yield from self._draw(state, state.chatting.start(work), sent)

    def _draw(self, state: PageState, job: PageJob | None = None, sent: bool = False) -> Iterator[Updates]:
        """Draw the chat while a job runs. A message that was `sent` leaves the box only once it has been accepted.

        Events overlap, as New chat does with a reply, and the page shows whichever frame came last. So an event ends
        only on a frame that was still true after it had been sent.
        """
        drawn = None

        def frame() -> Updates:
            nonlocal drawn, sent
            phase = state.phase()
            updates = self._frame(state)
            if phase != drawn:  # The box is left alone otherwise, as the user may be typing.
                updates[self._box] = box_buttons("Send", phase.is_busy)
                if sent and phase.accepted is job:
                    updates[self._box]["value"] = ""
                    sent = False
                updates[self._snapshot] = state.chat.contents.to_json()
            drawn = phase
            return updates

        for _ in job.frames() if job else ():
            yield frame()
        while state.phase() != drawn:
            yield frame()
        yield {self._chat: gr.skip()}  # Gradio sends an event's last output once more when the event ends.

    def _choice(self, values: Values) -> ModelChoice:
        return ModelChoice(*(values[each] or "" for each in self._pickers))

    def _submit(self, state: PageState, values: Values, text: str, turn: int | None) -> Callable[[PageJob], None]:
        """Return the work of answering a message. `turn` is the one that it replaces."""

        def work(job: PageJob) -> None:
            check_message(text)
            state.chat.set_typed_system(values[self._system] or "")
            seed = None if values[self._seed] == -1 else values[self._seed]
            sampling = Sampling(**self._sampling.named(values), seed=seed)
            conversation = state.load(job, self._choice(values))
            options = {"thinking": THINKING.get(values[self._thinking]), "max_tokens": values[self._max_tokens] or None}
            state.follow(job, conversation.say(text, sampling, turn=turn, **options))

        return work

    def _send(self, state: PageState, values: Values) -> Iterator[Updates]:
        return self._run(state, self._submit(state, values, values[self._box], state.editing), sent=True)

    def _retry(self, state: PageState, values: Values) -> Iterator[Updates]:
        turns = state.chat.turns
        return self._run(state, self._submit(state, values, turns[-1][0] if turns else "", len(turns) - 1))

    def _stop(self, request: gr.Request) -> None:
        self._pages.of(request).chatting.stop()

    def _on_action(self, snapshot: str | None, request: gr.Request, event: gr.EventData) -> Iterator[Updates]:
        state = self._state(request, snapshot)
        if event.action == "earlier":
            state.shown += TURNS_AT_ONCE
        else:
            turns = {str(number): text for number, (text, _) in enumerate(state.chat.turns)}
            text = turns.get(event.value) if event.action == "edit" else None
            state.editing = None if text is None else int(event.value)
            yield {self._box: text or ""}
        yield from self._draw(state)

    def _clear(self, state: PageState, _: Values) -> Iterator[Updates]:
        state.editing = None
        yield {self._name: "", self._saving: ""}
        yield from self._run(state, lambda _: state.chat.clear())

    def _load_model(self, state: PageState, values: Values) -> Iterator[Updates]:
        return self._run(state, lambda job: state.load(job, self._choice(values), reload=True))

    def _on_page_load(self, state: PageState, values: Values) -> Iterator[Updates]:
        yield {self._saved: gr.update(choices=saved.names()), self.model: self.refresh()}
        if not state.chatting.job:  # Else a quick user has sent a message already.
            yield from self._run(state, lambda _: state.chat.resume(self._choice(values)))

    def _follow_model(self, model: str | None, device: str, quantization: str) -> tuple[Any, Any]:
        """Show a picked build's own device and quantization. A bad choice is refused only when it is loaded."""
        if model and self._models.build_folder(model.strip()):
            with suppress(IngotError):
                fixed = self._models.resolve(ModelChoice(model, device, quantization))
                if fixed.device != device:
                    gr.Info(f"This build runs on {fixed.device}. For another device, pick the model itself.")
                return fixed.device, gr.update(value=fixed.quantization, interactive=False)
        return gr.skip(), gr.update(interactive=True)

    def _save_chat(self, state: PageState, values: Values) -> Iterator[Updates]:
        try:
            name = values[self._name].strip()
            state.chat.set_typed_system(values[self._system] or "")
            file, remark = state.chat.save(saved.path_for(name) if name else None)
        except IngotError as error:
            yield {self._saving: markup.note(str(error), "error")}
        else:
            listed = gr.update(choices=saved.names(), value=file.stem)
            note = markup.note(f"Saved as “{file.stem}”. {remark}".strip(), "warning" if remark else "note")
            yield {self._name: file.stem, self._saved: listed, self._saving: note}

    def _open_chat(self, state: PageState, values: Values) -> Iterator[Updates]:
        try:
            if not (name := values[self._saved]):
                raise IngotError("Pick a saved chat first.")
            file = saved.path_for(name)
            contents = saved.read(file)
        except IngotError as error:
            yield {self._saving: markup.note(str(error), "error")}
        else:
            state.editing = None
            job = state.chatting.start(lambda _: state.chat.restore(contents, file))
            yield {self._system: system_prompt_text(contents.system), self._name: file.stem, self._saving: ""}
            yield from self._draw(state, job)

    def _delete_chat(self, name: str | None) -> tuple[Any, Any]:
        if name not in saved.names():
            return gr.skip(), gr.skip()
        try:
            saved.path_for(name).unlink()
        except OSError as error:
            return gr.skip(), markup.note(f"Cannot delete {error.filename}: {error.strerror}.", "error")
        return gr.update(choices=saved.names(), value=None), markup.note(f"Deleted “{name}”.")
