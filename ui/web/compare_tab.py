"""The Compare tab: one prompt goes to several tenants, and their answers stream side by side."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any

import gradio as gr

from runtime import Engine, IngotError, Reply, Sampling
from runtime.scheduler.sampling import UNFILTERED, SamplingParams, is_greedy
from runtime.text.template import exchange, system_messages
from ui.chat import status
from ui.chat.session import parse_system_prompt
from ui.web import markup
from ui.web.jobs import PageJob
from ui.web.page import QUIET, Updates, actions, box_buttons, message_box
from ui.web.page_state import PageStates, check_message

_USUAL_TOKENS = 256
_BASE = " "  # No tenant can have this name.
_OWN = "Each one's own"
_NO_TENANTS = (
    "This tab sends one prompt to several fine-tunes of one base. Start Ingot with them:"
    " ingot ui BASE --delta NAME=PATH --delta NAME=PATH. `ingot delta create` makes a delta of a fine-tune."
)


@dataclass
class _Column:
    name: str
    reply: Reply | None = None
    remark: str = ""
    sampling: str = ""  # The settings that it answers with.
    timer: status.ReplyTimer = field(default_factory=status.ReplyTimer)

    def html(self, is_running: bool) -> str:
        if not (reply := self.reply):
            return markup.column(self.name, "", markup.note(self.remark, "error"))
        ending = "" if is_running or reply.finish_reason else "stopped"
        notes = ", ".join(filter(None, [ending, status.speed(reply, self.timer), self.sampling, self.remark]))
        text, is_thinking = reply.text or ("…" if is_running else ""), is_running and reply.is_thinking
        return markup.column(self.name, text, markup.note(notes), reply.reasoning_content, is_thinking)


def _described(params: SamplingParams) -> str:
    """Name the temperature, and every other setting that has an effect."""
    others = [name for name, off in UNFILTERED.named.items() if name != "temperature" and getattr(params, name) != off]
    names = ["temperature", *(name for name in others if name.endswith("penalty") or not is_greedy(params))]
    return ", ".join(f"{name} {getattr(params, name):g}" for name in names)


def _ask(engine: Engine, name: str, prompt: str, system: str | None, sampling: Sampling, max_tokens: int) -> _Column:
    """Begin a tenant's reply. One that refuses the prompt says so in its own column."""
    try:
        settings = engine.registry.find(name).prompts.settings
        used = _described(sampling.resolve(settings.sampling))
        if settings.chat_template:
            messages = [*system_messages(system), *exchange(prompt)]
            reply = engine.chat(messages, sampling, max_tokens=max_tokens, tenant=name)
            return _Column(name, reply, reply.notice or "", used)
        reply = engine.generate(prompt, sampling, max_tokens=max_tokens, tenant=name)
        return _Column(name, reply, "continuing plain text, as it has no chat template", used)
    except IngotError as error:
        return _Column(name, None, str(error))


def _temperature(typed: str) -> float | None:
    """Read the text field. Gradio's field for numbers cannot start empty."""
    try:
        return float(typed) if typed.strip() else None
    except ValueError:
        raise IngotError("The temperature is not a number. Type one, such as 0.7, or leave it empty.") from None


class CompareTab:
    def __init__(self, pages: PageStates, tab: gr.Tab) -> None:
        self._pages, self._models = pages, pages.models
        if not (tenants := self._models.tenants):
            gr.HTML(markup.note(_NO_TENANTS), padding=False)
            return
        choices = [("The base", _BASE), *((each, each) for each in tenants)]
        ticked = tenants if len(tenants) > 1 else [_BASE, *tenants]
        names = gr.CheckboxGroup(choices, value=ticked, label="Who answers")
        self._box = message_box(label="Prompt", placeholder="Ask them all", submit_btn="Compare")
        with gr.Row():
            system = gr.Textbox("", label="System prompt for all", placeholder="Each one's own; or type none", scale=2)
            self._temperature = gr.Textbox("", label="Temperature for all", placeholder=_OWN)
            max_tokens = gr.Number(_USUAL_TOKENS, precision=0, label="Longest answer, in tokens")
        self._answers = actions("answers", within="answers")
        inputs = [self._box, names, system, self._temperature, max_tokens]
        self._box.submit(self._compare, inputs, [self._box, self._answers, self._temperature], **QUIET)
        tab.select(self._own_temperatures, None, self._temperature, **QUIET)
        self._box.stop(self._stop, **QUIET)

    def _own_temperatures(self) -> Any:
        """Show in the empty field the temperatures that the loaded base and tenants have by default."""
        if not (engine := self._models.loaded(self._models.first)):
            return gr.skip()
        everyone = [engine.registry.base, *engine.registry.named.values()]
        own = {Sampling().resolve(each.prompts.settings.sampling).temperature for each in everyone}
        return gr.update(placeholder=f"{_OWN}: {', '.join(f'{each:g}' for each in sorted(own))}")

    def _compare(
        self, request: gr.Request, prompt: str, names: list[str], system: str, temperature: str, max_tokens: int | None
    ) -> Iterator[Updates]:
        models = self._models
        columns: list[_Column] = []

        def work(job: PageJob) -> None:
            check_message(prompt)
            if not names:
                raise IngotError("Nobody is picked. Tick at least one under “Who answers”.")
            engine = models.loaded(models.first) or models.load(models.first, models.build(models.first, job.report))
            # With the same random numbers for all, a difference between the answers is the models' own.
            sampling = Sampling(temperature=_temperature(temperature), seed=secrets.randbits(64))
            ticked = [each for each in (_BASE, *models.tenants) if each in names]
            picked = [engine.registry.base.name if each == _BASE else each for each in ticked]
            longest = max_tokens or _USUAL_TOKENS
            columns[:] = [_ask(engine, name, prompt, parse_system_prompt(system), sampling, longest) for name in picked]
            with ExitStack() as stack:  # The replies share the model's steps.
                timed = (each.timer.pieces(each.reply) for each in columns if each.reply)
                streams = [stack.enter_context(closing(each)) for each in timed]
                for _ in zip_longest(*streams):
                    job.raise_if_stopped()

        runner = self._pages.of(request).comparing
        job = runner.start(work)
        yield {self._box: box_buttons("Compare", is_busy=True)}
        for _ in chain(job.frames(), [None]):
            if runner.job is not job:  # A later prompt has the page now.
                return
            answers = "".join(each.html(job.is_running) for each in columns)
            yield {self._answers: f'{markup.progress(job)}<div class="columns">{answers}</div>'}
        yield {self._box: box_buttons("Compare", is_busy=False), self._temperature: self._own_temperatures()}

    def _stop(self, request: gr.Request) -> None:
        self._pages.of(request).comparing.stop()
