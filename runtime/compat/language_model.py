"""SHARK-Studio's `LanguageModel` and its stateful entry points, on an engine."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runtime.engine.conversation import Conversation
from runtime.engine.engine import Engine
from runtime.format.builds import PRECISIONS, QUANTIZATIONS, is_build
from runtime.format.manifest import WEIGHTS_FILES
from runtime.placement.builds import find_build
from runtime.scheduler.kv_cache import CachedSequence
from runtime.scheduler.sampling import UNFILTERED, Sampling
from runtime.system.errors import IngotError
from runtime.system.hardware import backends_of

History = Sequence[Sequence[str | None]]

_GREEDY = replace(UNFILTERED, temperature=0)  # As SHARK-Studio decodes, with none of the model's penalties.
_RECENT_AFTER_EVICTION = 252  # As in SHARK-Studio, whose scripts count on the room that this leaves.


class Token(np.ndarray[Any, np.dtype[np.int64]]):
    """int64 `[1, 1]`. Scripts that expect IREE's device array call `to_host` on it."""

    def to_host(self) -> NDArray[np.int64]:
        return np.asarray(self)


def token_row(token_ids: Any) -> list[int]:
    """Return the ids in a list, or in an array of NumPy, torch or IREE on any device."""
    on_host = next((getattr(token_ids, name)() for name in ("to_host", "cpu") if hasattr(token_ids, name)), token_ids)
    try:
        ids = np.atleast_2d(np.asarray(on_host))
    except (ValueError, TypeError) as error:
        raise IngotError("Give token ids as a list or an array, of shape [n] or [1, n].") from error
    if ids.shape[:-1] != (1,):
        raise IngotError(f"The token ids have shape {list(ids.shape)}, but must be [n] or [1, n].")
    return list(ids[0].tolist())


class Session:
    """A stateful sequence. The `run_` methods take token ids `[n]` or `[1, n]`, and return the greedy next token."""

    def __init__(self, engine: Engine, sequence: CachedSequence) -> None:
        self._engine, self._sequence = engine, sequence

    def run_initialize(self, token_ids: ArrayLike) -> Token:
        """Empty the cache, and prefill a prompt."""
        tokens = self._checked(token_ids, held=0)
        self._engine.scheduler.free(self._sequence)
        self._sequence.sinks = self._engine.limits.sinks()
        return self._next_token(tokens)

    def run_cached_initialize(self, token_ids: ArrayLike) -> Token:
        """Prefill more tokens after those in the cache."""
        return self._next_token(self._checked(token_ids, self.get_seq_step()))

    def run_forward(self, token_id: ArrayLike) -> Token:
        """Decode one generated token."""
        tokens = self._checked(token_id, self.get_seq_step())
        if len(tokens) != 1:
            raise IngotError(f"run_forward takes one token, not {len(tokens)}. run_cached_initialize takes several.")
        return self._next_token(tokens, generated=1)

    def get_seq_step(self) -> int:
        """Return how many tokens are in the cache."""
        return len(self._sequence.slots)

    def evict_kvcache_space(self) -> int:
        """Keep only the sinks and the last 252 tokens, and return `get_seq_step()`."""
        if not self._engine.window:
            raise IngotError("Streaming is off, so nothing can be evicted. Give streaming_llm=True.")
        self._engine.scheduler.evict(self._sequence, self._sequence.sinks + _RECENT_AFTER_EVICTION)
        return self.get_seq_step()

    def _checked(self, token_ids: ArrayLike, held: int) -> list[int]:
        tokens = self._engine.prompts.checked(token_row(token_ids))
        self._engine.limits.max_new_tokens(held + len(tokens))
        return tokens

    def _next_token(self, tokens: list[int], generated: int = 0) -> Token:
        logits = self._engine.scheduler.prefill(self._sequence, tokens, 1, generated)
        return logits.argmax(1, keepdims=True).view(Token)


class LanguageModel:
    """One chat with a model, which is built first if it is not in the cache."""

    def __init__(
        self,
        model_name: str | os.PathLike[str],
        hf_auth_token: str | None = None,
        device: str | None = None,
        quantization: str | None = "int4",
        precision: str | None = "",
        external_weights: str | None = None,
        use_system_prompt: bool = True,
        streaming_llm: bool = False,
        *,
        window: int | None = None,
        system_prompt: str | None = None,
    ) -> None:
        model = os.fspath(model_name)
        options = {
            "quantization": _normalized("quantization", quantization or "none", QUANTIZATIONS),
            "precision": _normalized("precision", precision, PRECISIONS),
            "external_weights": _normalized("external_weights", external_weights, WEIGHTS_FILES),
        }
        if quantization == "int4":  # The default must not refuse a build, or round a checkpoint, of another kind.
            del options["quantization"]
        elif options["quantization"] == "none" and not is_build(model) and backends_of(device or "cpu") == "cpu":
            options["precision"] = options["precision"] or "f32"
        self.build_folder = find_build(model, device, options, token=hf_auth_token)
        engine = Engine(self.build_folder, device=device, window="auto" if streaming_llm and window is None else window)
        self._conversation = Conversation(engine, system_prompt if use_system_prompt else "")
        self.session = Session(engine, self._conversation.sequence)

    def chat(
        self, prompt: str | History, sampling: Sampling | None = None, **options: Any
    ) -> Iterator[tuple[str, float]]:
        """Yield, for each token of the next turn, all its text so far and the seconds that it took."""
        if not isinstance(prompt, str):
            *earlier, (prompt, _) = _pairs(prompt)
            self._conversation.restore(earlier)
        reply = self._conversation.say(prompt, sampling or _GREEDY, **options)
        if reply.notice:
            logging.getLogger("ingot").warning(f"warning: {reply.notice}")
        spent = 0.0
        with closing(reply):
            for _ in reply.pieces():
                if reply.progress and reply.progress.token is not None:
                    before, spent = spent, reply.prefill_seconds + reply.decode_seconds
                    yield reply.text, spent - before

    def reset(self) -> None:
        """Start a new chat."""
        self._conversation.restore([])
        self._conversation.close()


def _normalized(name: str, value: str | None, choices: Collection[str]) -> str | None:
    """Return our spelling of an argument, or None if it is empty."""
    if not value:
        return None
    ours = str(value).lower().replace("fp", "f").lstrip(".")
    if ours not in choices:
        raise IngotError(f"{name} is {value!r}, but must be one of {', '.join(choices)}.")
    return ours


def _pairs(history: History) -> list[tuple[str, str]]:
    match history:
        case [*_, [str(), None | ""]] if all(map(_is_pair, history)):
            return [(str(message), reply or "") for message, reply in history]
    raise IngotError('Give the prompt as text, or as a history such as [["Hi", "Hello."], ["How are you?", ""]].')


def _is_pair(turn: object) -> bool:
    match turn:
        case [str(), str() | None]:
            return True
    return False
