"""`/v1/completions`."""

import sys
from collections.abc import Iterator
from itertools import accumulate, chain

from tokenizers import Tokenizer

from runtime.engine.reply import Reply
from runtime.scheduler.logprobs import Score, ScoreList
from runtime.scheduler.request import Prompt
from runtime.server.answer import Answer, Json, OpenAiAnswer, OpenAiChoice, choice_bytes, score_bytes
from runtime.server.budget import Hold
from runtime.server.errors import Refusal
from runtime.server.fields import CompletionRequest
from runtime.server.model import ServedModel

_USUAL_TOKENS = 16  # The API's default.


def answer_completion(model: ServedModel, request: CompletionRequest, scope: str, hold: Hold) -> Answer:
    """Refuses whatever can be refused before any work."""
    engine, choices = model.engine, list[OpenAiChoice]()
    if (request.best_of or 1) > request.per_prompt:
        raise Refusal("Ingot does not support best_of above n. Raise n, and pick by logprobs.", "best_of")
    if request.stop:
        model.prompts.need_tokenizer()
    if request.logprobs is not None:
        _ = model.vocabulary  # It takes a moment to make, which must not be spent between two steps.
    # With max_tokens at 0, the one token that is drawn is not shown.
    max_tokens = model.most_tokens(_USUAL_TOKENS if request.max_tokens is None else max(request.max_tokens, 1))
    options = request.reply_options()
    for given in request.prompts:
        is_text = isinstance(given, str)
        tokens = model.prompts.text(given, add_special=True) if is_text else model.prompts.checked(given)
        hold.add(request.per_prompt * choice_bytes(len(tokens)))
        text = given
        if not is_text:  # Only an echo and the offsets of logprobs need it.
            text = _text_of(tokens, model.prompts.tokenizer) if request.echo or request.logprobs is not None else ""
        if request.echo:
            hold.add(request.per_prompt * (sys.getsizeof(text) + len(tokens) * score_bytes(request.logprobs)))
        for number in range(request.per_prompt):
            reply = engine.reply(
                model.tenant,
                Prompt(tokens, engine.limits.sinks()),
                request.sampling(number, model.prompts.settings.sampling),
                max_tokens=max_tokens,
                continued=tokens,
                logprobs=request.logprobs,
                score_prompt=bool(request.echo) and request.logprobs is not None,
                scope=scope,
                **options,
            )
            choices.append(_TextChoice(len(choices), reply, model, request, text))
    return OpenAiAnswer(model, request, choices, is_chat=False)


def _text_of(tokens: list[int], tokenizer: Tokenizer | None) -> str:
    return tokenizer.decode(tokens, skip_special_tokens=False) if tokenizer else "".join(f"{each}," for each in tokens)


class _TextChoice(OpenAiChoice):
    """A build without a tokenizer writes token ids, as `ingot generate` does."""

    def __init__(self, index: int, reply: Reply, model: ServedModel, request: CompletionRequest, prompt: str) -> None:
        super().__init__(index, reply, bool(request.stream))
        self._model, self._request, self._tokenizer = model, request, model.prompts.tokenizer
        self._prompt, self._is_silent = prompt, request.max_tokens == 0
        self._offset = len(prompt)  # In the text, of the next token that gets a logprob.
        self._pieces: list[str] = []  # Unless it is streamed.

    @property
    def generated(self) -> int:
        return 0 if self._is_silent else super().generated

    def parts(self, piece: str) -> list[Json]:
        reply, is_first = self.reply, len(self.reply.token_ids) == 1
        if not self._tokenizer:
            piece = f"{',' * (not is_first)}{reply.token_ids[-1]}"
        piece, scores = ("", None) if self._is_silent else (piece, self._scores(piece))
        if not self._is_streamed:
            self._pieces.append(piece)
            return []
        echoes = is_first and bool(self._request.echo)
        if not (piece or scores or echoes or reply.finish_reason):
            return []
        part = self._part(piece, scores or ScoreList(), echoes)
        self._offset += sum(map(self._length, scores.tokens)) if scores else 0
        return [part]

    def whole(self) -> Json:
        return self._part("".join(self._pieces), self._all_scores, bool(self._request.echo))

    def _part(self, text: str, scores: ScoreList, echoes: bool) -> Json:
        return {
            "index": self.index,
            "text": self._prompt + text if echoes else text,
            "logprobs": None if self._request.logprobs is None else self._logprobs(scores, echoes),
            "finish_reason": "length" if self._is_silent else self.reply.finish_reason,
        }

    def _logprobs(self, scores: ScoreList, echoes: bool) -> Json:
        request, start = self.reply.request, self._offset
        prompt = request.tokens[: request.prompt_length if echoes else 0]

        def each_score() -> Iterator[Score | None]:  # Nothing comes before a prompt's first token to score it.
            return chain([None], request.prompt_scores, scores) if echoes else iter(scores)

        def offsets() -> Iterator[int]:
            """The prompt's are counted back from its end, as the tokenizer may have put a token or a space in front."""
            lengths = map(self._length, (prompt + scores.tokens)[:-1])
            if prompt or scores:
                yield from (
                    max(each, 0) for each in accumulate(lengths, initial=start - sum(map(self._length, prompt)))
                )

        return {
            "tokens": map(self._model.vocabulary.spelling, chain(prompt, scores.tokens)),
            "token_logprobs": (each and each.logprob for each in each_score()),
            "top_logprobs": (each and self._top_logprobs(each) for each in each_score()),
            "text_offset": offsets(),
        }

    def _top_logprobs(self, score: Score) -> dict[str, float]:
        spelling = self._model.vocabulary.spelling
        return {spelling(token): logprob for token, logprob in [*score.likeliest, (score.token, score.logprob)]}

    def _length(self, token: int) -> int:
        """How many characters start in it."""
        return sum(byte & 0xC0 != 0x80 for byte in self._model.vocabulary.bytes_of(token))
