"""Prepares a `CompletionRequest` for the engine."""

import sys

from tokenizers import Tokenizer

from runtime.engine.reply import Reply
from runtime.scheduler.request import Prompt
from runtime.server.budget import Reservation
from runtime.server.choice import Choice, choice_bytes, logprob_bytes
from runtime.server.model import ServedModel
from runtime.server.protocol import CompletionRequest, Event, Logprobs, PromptEcho, TextDelta, Usage


def prepare_completion(
    model: ServedModel, request: CompletionRequest, scope: str, reservation: Reservation
) -> list[Choice]:
    """Tokenize the prompt and return its choices. Whatever is wrong with the request is raised here."""
    if request.stop:
        model.prompts.need_tokenizer()
    if isinstance(request.prompt, str):
        text = request.prompt
        tokens = model.prompts.text(text, add_special=True)
    else:
        tokens = model.prompts.checked(request.prompt)
        text = _decode(tokens, model.prompts.tokenizer) if request.echo or request.logprobs is not None else ""
    reservation.add(request.n * choice_bytes(len(tokens)))
    if request.echo:
        reservation.add(request.n * (sys.getsizeof(text) + len(tokens) * logprob_bytes(request.logprobs)))
    prompt = Prompt(tokens, model.engine.limits.sinks())
    score_prompt = request.echo and request.logprobs is not None
    choices: list[Choice] = []
    for number in range(request.n):
        reply = model.reply(request, number, prompt, scope=scope, continued=tokens, score_prompt=score_prompt)
        choices.append(_CompletionChoice(model, request, reply, number == 0, text))
    return choices


def _decode(tokens: list[int], tokenizer: Tokenizer | None) -> str:
    return tokenizer.decode(tokens, skip_special_tokens=False) if tokenizer else "".join(f"{each}," for each in tokens)


class _CompletionChoice(Choice):
    def __init__(
        self, model: ServedModel, request: CompletionRequest, reply: Reply, is_first: bool, prompt: str
    ) -> None:
        super().__init__(model, request, reply, is_first)
        self._echo, self._prompt = request.echo, prompt
        self._is_hidden = request.max_tokens == 0  # The engine samples one token all the same.
        self._has_started = False

    def usage(self) -> Usage:
        return super().usage()._replace(completion_tokens=0) if self._is_hidden else super().usage()

    def _finish_reason(self) -> str:
        return "length" if self._is_hidden else super()._finish_reason()

    def _deltas(self, index: int, text: str, logprobs: Logprobs | None, stream: bool) -> list[Event]:
        if self._is_hidden:
            text, logprobs = "", None
        elif not self._model.prompts.tokenizer:  # It writes token ids, as `ingot generate` does.
            tokens = self.reply.token_ids[-1:] if stream else self.reply.token_ids
            text = ("," if self._has_started else "") + ",".join(map(str, tokens))
        events: list[Event] = [TextDelta(index, text, bool(self.reply.finish_reason), logprobs)]
        if not self._has_started and (self._echo or self._vocabulary):
            events.insert(0, self._prompt_echo(index))
        self._has_started = True
        return events

    def _prompt_echo(self, index: int) -> PromptEcho:
        echo = PromptEcho(index, len(self._prompt), self._prompt if self._echo else "")
        if not (self._echo and self._vocabulary):
            return echo
        request, bytes_of = self.reply.request, self._vocabulary.bytes_of
        logprobs = Logprobs(request.prompt_scores, bytes_of)
        return echo._replace(first_token=bytes_of(request.tokens[0]), logprobs=logprobs)
