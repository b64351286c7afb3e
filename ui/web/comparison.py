"""Has one prompt answered by several tenants in the same steps of the model."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import zip_longest

from runtime import Engine, IngotError, Reply, Sampling
from runtime.scheduler.sampling import UNFILTERED, SamplingParams, is_greedy
from runtime.text.template import exchange, system_messages
from ui.chat import status
from ui.web import markup
from ui.web.jobs import PageJob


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
        return markup.column(self.name, reply.text or ("…" if is_running else ""), markup.note(notes))


def _described(params: SamplingParams) -> str:
    """Name the temperature, and every other setting that has an effect."""
    others = [name for name, off in UNFILTERED.named.items() if name != "temperature" and getattr(params, name) != off]
    names = ["temperature", *(name for name in others if name.endswith("penalty") or not is_greedy(params))]
    return ", ".join(f"{name} {getattr(params, name):g}" for name in names)


class Comparison:
    def __init__(self, prompt: str, system: str | None, max_tokens: int) -> None:
        self._prompt, self._system, self._max_tokens = prompt, system, max_tokens
        self._columns: list[_Column] = []

    def run(self, job: PageJob, engine: Engine, names: list[str], sampling: Sampling) -> None:
        """Generate each tenant's reply. One that refuses the prompt says so in its own column."""
        messages = [*system_messages(self._system), *exchange(self._prompt)]

        def start(name: str) -> _Column:
            try:
                settings = engine.registry.find(name).prompts.settings
                used = _described(sampling.resolve(settings.sampling))
                if settings.chat_template:
                    reply = engine.chat(messages, sampling, max_tokens=self._max_tokens, tenant=name)
                    return _Column(name, reply, reply.notice or "", used)
                reply = engine.generate(self._prompt, sampling, max_tokens=self._max_tokens, tenant=name)
                return _Column(name, reply, "continuing plain text, as it has no chat template", used)
            except IngotError as error:
                return _Column(name, None, str(error))

        self._columns = list(map(start, names))
        with ExitStack() as stack:
            timed = (each.timer.pieces(each.reply) for each in self._columns if each.reply)
            streams = [stack.enter_context(closing(each)) for each in timed]
            for _ in zip_longest(*streams):
                job.raise_if_stopped()

    def html(self, is_running: bool) -> str:
        return f'<div class="columns">{"".join(each.html(is_running) for each in self._columns)}</div>'
