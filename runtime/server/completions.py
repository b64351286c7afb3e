"""`/v1/completions`."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from runtime.reply import Reply
from runtime.request import Prompt
from runtime.sampling import Score
from runtime.server.answer import Answer, Json, OpenAiAnswer, OpenAiChoice
from runtime.server.errors import Refusal
from runtime.server.fields import CompletionRequest
from runtime.server.model import ServedModel
from runtime.server.shapes import TextChoice, TextLogprobs

_USUAL_TOKENS = 16  # The API's default.


def answer_completion(model: ServedModel, request: CompletionRequest) -> Answer:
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
    for given in request.prompts:
        is_text = isinstance(given, str)
        tokens = model.prompts.text(given, add_special=True) if is_text else model.prompts.checked(given)
        text = given if is_text else _text_of(tokens, model.prompts.tokenizer)
        for number in range(request.per_prompt):
            reply = engine.reply(
                model.tenant,
                Prompt(tokens, engine.limits.sinks()),
                request.sampling(number, model.prompts.settings.sampling),
                max_tokens=max_tokens,
                continued=tokens,
                logprobs=request.logprobs,
                score_prompt=bool(request.echo) and request.logprobs is not None,
                **request.reply_options(),
            )
            choices.append(_TextChoice(len(choices), reply, model, request, text))
    return OpenAiAnswer(model, request, choices, is_chat=False)


def _text_of(tokens: list[int], tokenizer: Tokenizer | None) -> str:
    return tokenizer.decode(tokens, skip_special_tokens=False) if tokenizer else "".join(f"{each}," for each in tokens)


class _Entry(NamedTuple):
    token: str
    logprob: float | None
    likeliest: dict[str, float] | None
    offset: int


class _TextChoice(OpenAiChoice):
    """A build without a tokenizer writes token ids, as `ingot generate` does."""

    def __init__(self, index: int, reply: Reply, model: ServedModel, request: CompletionRequest, prompt: str) -> None:
        super().__init__(index, reply)
        self._model, self._request, self._tokenizer = model, request, model.prompts.tokenizer
        self._prompt, self._offset, self._is_silent = prompt, len(prompt), request.max_tokens == 0
        self._pieces: list[str] = []
        self._entries: list[_Entry] = []

    @property
    def generated(self) -> int:
        return 0 if self._is_silent else super().generated

    def parts(self, piece: str) -> list[Json]:
        reply, is_first = self.reply, len(self.reply.token_ids) == 1
        if not self._tokenizer:
            piece = f"{',' * (not is_first)}{reply.token_ids[-1]}"
        piece, scores = ("", []) if self._is_silent else (piece, self._scores(piece))
        entries = self._prompt_entries() if is_first and reply.request.scores_prompt else []
        entries += [self._entry(each.token, each) for each in scores]
        if is_first and self._request.echo:
            piece = self._prompt + piece
        self._pieces.append(piece)
        self._entries += entries
        return [self._part(piece, entries)] if piece or entries or reply.finish_reason else []

    def whole(self) -> TextChoice:
        return self._part("".join(self._pieces), self._entries)

    def _part(self, text: str, entries: Sequence[_Entry]) -> TextChoice:
        logprobs: TextLogprobs = {
            "tokens": [each.token for each in entries],
            "token_logprobs": [each.logprob for each in entries],
            "top_logprobs": [each.likeliest for each in entries],
            "text_offset": [each.offset for each in entries],
        }
        return {
            "index": self.index,
            "text": text,
            "logprobs": None if self._request.logprobs is None else logprobs,
            "finish_reason": "length" if self._is_silent else self.reply.finish_reason,
        }

    def _prompt_entries(self) -> list[_Entry]:
        """Offsets are counted back from its end, since the tokenizer may have put a token or a space in front."""
        request = self.reply.request
        tokens = request.tokens[: request.prompt_length]
        self._offset -= sum(map(self._length, tokens))
        return [self._entry(*each) for each in zip(tokens, [None, *request.prompt_scores], strict=True)]

    def _entry(self, token: int, score: Score | None) -> _Entry:
        offset, self._offset = max(self._offset, 0), self._offset + self._length(token)
        spelling = self._model.vocabulary.spelling
        if not score:
            return _Entry(spelling(token), None, None, offset)
        likeliest = {spelling(each): logprob for each, logprob in [*score.likeliest, (token, score.logprob)]}
        return _Entry(spelling(token), score.logprob, likeliest, offset)

    def _length(self, token: int) -> int:
        """How many characters start in it."""
        return sum(byte & 0xC0 != 0x80 for byte in self._model.vocabulary.bytes_of(token))
