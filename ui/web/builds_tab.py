"""The Builds tab: what is cached, making another build, and removing one."""

from collections.abc import Iterator

import gradio as gr

from aot.cache import upkeep
from aot.catalog import read_rows
from runtime import IngotError
from runtime.format.builds import PRECISIONS, QUANTIZATIONS, export, flags
from runtime.system import hardware
from runtime.system.child import Progress
from runtime.system.disk import readable_size
from ui.terminal import inventory
from ui.web import markup
from ui.web.jobs import PageJob
from ui.web.page import QUIET, Updates, actions, typed_dropdown
from ui.web.page_state import PageStates


class BuildsTab:
    def __init__(self, pages: PageStates, tabs: gr.Tabs, model_picker: gr.Dropdown) -> None:
        self._pages, self._tabs, self._picker = pages, tabs, model_picker
        self._artifacts = pages.models.artifacts
        self.table = actions("builds", within="builds")
        gr.HTML("<h3>Build another</h3>", padding=False)
        with gr.Row():
            model = typed_dropdown(list(read_rows()), label="Model to build", scale=2)
            options = [
                gr.Dropdown(list(hardware.DRIVERS), label="Backend", min_width=120),
                gr.Textbox("", label="Target", placeholder="What is here", min_width=120),
                gr.Dropdown(QUANTIZATIONS, label="Weights", min_width=120),
                gr.Dropdown(PRECISIONS, label="Precision", min_width=120),
            ]
        with gr.Row():
            self._start = gr.Button("Build", variant="primary", size="md", scale=0)
            self._stop = gr.Button("Stop the build", size="md", scale=0, interactive=False)
        self._progress = gr.HTML(elem_id="building", padding=False)
        outputs = [self.table, self._progress, self._start, self._stop]
        self._start.click(self._build, [model, *options], outputs, **QUIET)
        self._stop.click(self._stop_build, **QUIET)
        self.table.click(self._on_action, None, [self.table, tabs, model_picker], **QUIET)

    def listing(self, message: str = "") -> str:
        rows = [_row(each) for each in upkeep.builds(self._artifacts)]
        total = readable_size(upkeep.total_size(self._artifacts))
        summary = markup.note(f"{self._artifacts} holds {total}. Builds share files, and each is counted once.")
        table = markup.table(inventory.BUILD_HEADINGS, rows) if rows else markup.note("No builds yet.")
        return table + summary + message

    def _build(
        self, request: gr.Request, model: str | None, backend: str, target: str, quantization: str, precision: str
    ) -> Iterator[Updates]:
        options = dict(backend=backend, target=target.strip() or None, quantization=quantization, precision=precision)

        def work(job: PageJob) -> None:
            job.report(Progress(f"Building {model}"))
            export((model or "").strip(), flags(options | {"artifacts": self._artifacts}), watch=job.report)

        def buttons(busy: bool) -> Updates:
            return {self._start: gr.update(interactive=not busy), self._stop: gr.update(interactive=busy)}

        job = self._pages.of(request).building.start(work)
        for _ in job.frames():
            yield {self._progress: markup.progress(job)} | buttons(busy=True)
        ending = "The build was stopped. Its finished parts are kept." if job.was_stopped else f"Built {model}."
        outcome = markup.progress(job) + ("" if job.error else markup.note(ending))
        yield {self._progress: outcome, self.table: self.listing()} | buttons(busy=False)

    def _stop_build(self, request: gr.Request) -> None:
        self._pages.of(request).building.stop()

    def _on_action(self, event: gr.EventData) -> Updates:
        if event.action == "chat":
            return {self._tabs: gr.Tabs(selected="chat"), self._picker: event.value}
        try:
            message = markup.note(" ".join(inventory.remove_entries(self._artifacts, [event.value])))
        except (IngotError, OSError) as error:
            message = markup.note(str(error), "error")
        return {self.table: self.listing(message)}


def _row(build: upkeep.CachedBuild) -> tuple[list[str], str]:
    cells = inventory.build_cells(build)
    remove = markup.button("Remove", "remove", build.name, confirm=f"Remove {build.name}, of {cells[0]}?")
    can_chat = bool(build.manifest and build.manifest.text.chat_template)
    return cells, (markup.button("Chat", "chat", build.name) if can_chat else "") + remove
