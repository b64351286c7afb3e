"""The Compare tab's state: one prompt goes to several tenants, and their answers stream side by side."""

import json
import secrets
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from runtime import Engine, IngotError, Reply, Sampling
from runtime.scheduler.sampling import UNFILTERED, SamplingParams, is_greedy
from runtime.text.template import exchange, system_messages
from ui.chat import status
from ui.chat.models import ModelPool
from ui.chat.session import parse_system_prompt
from ui.web import messages, settings
from ui.web.jobs import Builds, Job
from ui.web.wording import for_page

USUAL_TOKENS = 256
BASE = " "  # No tenant can have this name.
LABELS = {
    "prompt": "Prompt",
    "system": "System prompt for all",
    "temperature": "Temperature for all",
    "max_tokens": "Longest answer",
}


class Answer(NamedTuple):
    name: str
    text: str = ""
    notes: str = ""
    error: str = ""
    thought: str = ""


@dataclass
class _Column:
    name: str
    reply: Reply | None = None
    remark: str = ""
    sampling: str = ""  # The settings that it answers with.
    timer: status.ReplyTimer = field(default_factory=status.ReplyTimer)

    def answer(self, is_running: bool) -> Answer:
        if not (reply := self.reply):
            return Answer(self.name, error=self.remark)
        ending = "" if is_running or reply.finish_reason else "stopped"
        notes = ", ".join(filter(None, [ending, status.speed(reply, self.timer), self.sampling, self.remark]))
        return Answer(self.name, reply.text or "…" * is_running, notes, "", reply.reasoning_content)


class Comparison:
    def __init__(self, models: ModelPool, builds: Builds, fields: dict[str, str]) -> None:
        """`fields` are the app's memory of the tab, which has the last answers too."""
        self._models, self._builds, self.fields = models, builds, fields
        self.job: Job | None = None
        self._columns: list[_Column] = []  # While they are being answered.

    @property
    def is_busy(self) -> bool:
        return bool(self.job and self.job.is_running)

    @property
    def ticks(self) -> dict[str, str]:
        """Whether each of the base and the tenants answers, by its field's name."""
        tenants = self._models.tenants
        usual = {f"who.{BASE}": "on" * (len(tenants) < 2), **{f"who.{each}": "on" for each in tenants}}
        return {name: self.fields.get(name, value) for name, value in usual.items()}

    @property
    def answers(self) -> list[Answer]:
        if columns := self._columns:
            return [each.answer(is_running=True) for each in columns]
        with suppress(ValueError, TypeError):
            return [Answer(*map(str, each)) for each in json.loads(self.fields.get("answers", "[]"))]
        return []

    def own_temperatures(self) -> list[float]:
        """Return those that the loaded base and tenants have by default."""
        if not (engine := self._models.loaded(self._models.first)):
            return []
        everyone = [engine.registry.base, *engine.registry.named.values()]
        return sorted({Sampling().resolve(each.prompts.settings.sampling).temperature for each in everyone})

    def start(self) -> None:
        if not self.is_busy:
            self.job = Job(self._compare, LABELS)

    def stop(self) -> None:
        if self.job:
            self.job.stop()

    def _compare(self, job: Job) -> None:
        models, fields = self._models, dict(self.fields)
        messages.check(prompt := fields.get("prompt", ""))
        if not (ticked := [name.removeprefix("who.") for name, is_ticked in self.ticks.items() if is_ticked]):
            raise IngotError("Nobody is picked. Tick at least one under “Who answers”.")
        # With the same random numbers for all, a difference between the answers is the models' own.
        sampling = Sampling(temperature=settings.number(fields, "temperature"), seed=secrets.randbits(64))
        longest = settings.number(fields, "max_tokens") or USUAL_TOKENS
        if not (engine := models.loaded(first := models.first)):
            engine = models.load(
                first, self._builds.build_for(job, first.model, lambda watch: models.build(first, watch))
            )
        picked = [engine.registry.base.name if each == BASE else each for each in ticked]
        system = parse_system_prompt(fields.get("system", ""))
        self._columns = [_ask(engine, name, prompt, system, sampling, longest) for name in picked]
        try:
            with ExitStack() as stack:  # The replies share the model's steps.
                timed = (each.timer.pieces(each.reply) for each in self._columns if each.reply)
                for _ in zip_longest(*[stack.enter_context(closing(each)) for each in timed]):
                    job.raise_if_stopped()
        finally:
            self.fields["answers"] = json.dumps([each.answer(is_running=False) for each in self._columns])
            self._columns = []


def _described(params: SamplingParams) -> str:
    """Name the temperature, and every other setting that has an effect."""
    others = [name for name, off in UNFILTERED.named.items() if name != "temperature" and getattr(params, name) != off]
    names = ["temperature", *(name for name in others if name.endswith("penalty") or not is_greedy(params))]
    return ", ".join(f"{settings.LABELS[name].lower()} {getattr(params, name):g}" for name in names)


def _ask(engine: Engine, name: str, prompt: str, system: str | None, sampling: Sampling, max_tokens: int) -> _Column:
    """Begin a tenant's reply. One that refuses the prompt says so in its own column."""
    try:
        text = engine.registry.find(name).prompts.settings
        used = _described(sampling.resolve(text.sampling))
        if text.chat_template:
            turns = [*system_messages(system), *exchange(prompt)]
            reply = engine.chat(turns, sampling, max_tokens=max_tokens, tenant=name)
            return _Column(name, reply, reply.notice or "", used)
        reply = engine.generate(prompt, sampling, max_tokens=max_tokens, tenant=name)
        return _Column(name, reply, "continuing plain text, as it has no chat template", used)
    except IngotError as error:
        return _Column(name, None, for_page(str(error), LABELS))
