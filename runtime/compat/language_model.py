"""SHARK-Studio's `LanguageModel`, on an engine."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from runtime.compat.session import Session
from runtime.engine.conversation import Conversation
from runtime.engine.engine import Engine
from runtime.format.builds import PRECISIONS, QUANTIZATIONS, find_build, is_build
from runtime.format.manifest import WEIGHTS_FILES
from runtime.scheduler.sampling import UNFILTERED, Sampling
from runtime.system.errors import IngotError
from runtime.system.hardware import parse_address

History = Sequence[Sequence[str | None]]

_GREEDY = replace(UNFILTERED, temperature=0)  # As SHARK-Studio decodes, with none of the model's penalties.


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
        elif options["quantization"] == "none" and not is_build(model) and parse_address(device or "cpu")[0] == "cpu":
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
