"""Holds a reply's thought to a budget, and starts its grammar only after the thought."""

from collections.abc import Collection, Sequence

import numpy as np

from runtime.engine.prompts import Prompts
from runtime.scheduler.sampling import AnswerConstraint, Mask
from runtime.text.thoughts import Phase, ThoughtFormat, ThoughtParser
from runtime.text.tokenizing import encode


class ForcedTokens:
    """A `Constraint` under which a reply starts with these tokens, and is then free."""

    def __init__(self, tokens: Sequence[int], vocab_size: int) -> None:
        self.tokens, self._size = tokens, vocab_size

    def allowed(self) -> Mask | None:
        return np.arange(self._size) == self.tokens[0] if self.tokens else None

    def accept(self, token: int) -> None:
        self.tokens = self.tokens[1:]

    def copy(self) -> "ForcedTokens":
        return ForcedTokens(self.tokens, self._size)


class ThoughtConstraint:
    """The sampler's `Constraint` for a reply that may think. `answer` is the one for what follows the thought.

    The sampler runs ahead of the reply's reader, so this follows the marks with a parser of its own.
    """

    def __init__(
        self,
        prompts: Prompts,
        form: ThoughtFormat,
        phase: Phase,
        budget: int | None,
        answer: AnswerConstraint | None,
        stop_tokens: Collection[int],
    ) -> None:
        self._tokenizer, self._form, self._parser = prompts.need_tokenizer(), form, ThoughtParser(form, phase)
        self._left = budget
        self._forced = ForcedTokens([], prompts.vocab_size)
        if not answer and form.answer_headers:
            answer = ForcedTokens(encode(self._tokenizer, form.answer_headers[0]), prompts.vocab_size)
        self._after_thought = answer
        # At the start it is not known whether a token opens a thought or the answer, so both are followed.
        self._answer = answer and answer.copy()
        self._opening = encode(self._tokenizer, form.opening) if prompts.thinks and budget != 0 else []
        self._fits_answer: Mask | None = None
        self._in_thought: Mask | None = None
        first = answer.allowed() if answer else None
        if first is not None and not first[is_stop := np.isin(np.arange(len(first)), [*stop_tokens])].any():
            self._in_thought = ~is_stop  # The answer may not be empty, so the reply must get there.
        self._close_if_due()

    def allowed(self) -> Mask | None:
        if self._forced.tokens:
            return self._forced.allowed()
        if self._parser.phase is Phase.THOUGHT:
            return self._in_thought
        self._fits_answer = mask = self._answer.allowed() if self._answer else None
        if self._parser.phase is Phase.START and self._opening and mask is not None:
            mask = mask.copy()
            mask[self._opening[0]] = True
        return mask

    def accept(self, token: int) -> None:
        phase = self._parser.phase
        if self._forced.tokens:
            self._forced.accept(token)
        elif phase is Phase.THOUGHT:
            self._left = self._left and self._left - 1
        else:
            self._opening = self._opening[1:] if self._opening[:1] == [token] else []
            if self._fits_answer is not None and not self._fits_answer[token]:
                self._forced.tokens = self._opening
            elif self._answer:
                self._answer.accept(token)
        if phase is not Phase.ANSWER:
            self._parser.push(self._tokenizer.decode([token], skip_special_tokens=False))
            self._close_if_due()

    def _close_if_due(self) -> None:
        if self._parser.phase is not Phase.THOUGHT:
            return
        self._answer = self._after_thought
        if self._forced.tokens:
            return
        form, partial = self._form, self._parser.partial_closing
        if self._answer and partial == form.closing[:-1]:
            # A token that ran on past the mark's last character would start the answer unseen by its grammar.
            self._forced.tokens = [*filter(None, [self._tokenizer.token_to_id(form.closing[-1])])]
        elif self._left == 0:
            # The gap matters: without it, a model often takes no notice of the mark, and thinks on in its answer.
            begun, closing = (encode(self._tokenizer, each) for each in (partial, form.closing))
            is_begun = begun and closing[: len(begun)] == begun
            self._forced.tokens = (
                closing[len(begun) :] if is_begun else encode(self._tokenizer, form.gap + form.closing)
            )
