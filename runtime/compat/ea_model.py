"""EAGLE's `EaModel`, on an engine."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from runtime.compat.language_model import token_row
from runtime.engine.engine import Engine
from runtime.engine.prompts import Prompts
from runtime.engine.reply import Reply
from runtime.format.builds import is_build
from runtime.placement.builds import find_build
from runtime.scheduler.sampling import UNFILTERED
from runtime.scheduler.speculation.settings import ADAPTIVE, OFF, Speculation
from runtime.system.errors import IngotError

# Of transformers' loader. The build's own options take their place.
_IGNORED = {"Type", "threshold", "torch_dtype", "dtype", "low_cpu_mem_usage", "device_map", "use_eagle3"}


class _Tokenizer:
    """As much of a transformers tokenizer as EAGLE's examples use."""

    def __init__(self, prompts: Prompts) -> None:
        self._prompts = prompts
        self.eos_token_id = next(iter(prompts.settings.stop_tokens), None)

    def __call__(self, text: str | list[str], add_special_tokens: bool = True) -> SimpleNamespace:
        encode = partial(self._prompts.text, add_special=add_special_tokens)
        return SimpleNamespace(input_ids=encode(text) if isinstance(text, str) else list(map(encode, text)))

    def decode(self, token_ids: Any, skip_special_tokens: bool = False) -> str:
        return str(self._prompts.need_tokenizer().decode(token_row(token_ids), skip_special_tokens))


class EaModel:
    """EAGLE's interface. It takes ids `[n]` or `[1, n]`, and returns `[1, n]`: in torch if given so, else in NumPy."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.tokenizer = _Tokenizer(engine.prompts)

    @classmethod
    def from_pretrained(
        cls,
        base_model_path: str | os.PathLike[str],
        ea_model_path: str | os.PathLike[str] | None = None,
        total_token: int = ADAPTIVE,
        depth: int = 5,
        top_k: int = 10,
        *,
        device: str | None = None,
        quantization: str | None = None,
        precision: str | None = None,
        **ignored: Any,
    ) -> "EaModel":
        """Load a model, building it if it is not in the cache. Without a head, it gets the one in model_map.yaml."""
        if unknown := ignored.keys() - _IGNORED:
            raise IngotError(f"from_pretrained has no option {min(unknown)}. Use device, quantization or precision.")
        speculation = Speculation(method="eagle", total_token=total_token, depth=depth, top_k=top_k)
        model = os.fspath(base_model_path)
        draft = os.fspath(ea_model_path) if ea_model_path else None if is_build(model) else "auto"
        build = find_build(model, device, {"draft": draft, "quantization": quantization, "precision": precision})
        return cls(Engine(build, device=device, speculation=speculation))

    def eval(self) -> "EaModel":
        return self

    def get_tokenizer(self) -> _Tokenizer:
        return self.tokenizer

    def eagenerate(self, input_ids: Any, *arguments: Any, **options: Any) -> Any:
        """Return the prompt and the reply. With `log`, also how many tokens are new, and the last round's index."""
        return _whole(input_ids, *self._begin(None, input_ids, *arguments, **options))

    def naivegenerate(self, input_ids: Any, *arguments: Any, **options: Any) -> Any:
        return _whole(input_ids, *self._begin(OFF, input_ids, *arguments, **options))

    def ea_generate(self, input_ids: Any, *arguments: Any, **options: Any) -> Iterator[Any]:
        """Yield the prompt and the reply so far, after each round."""
        return _rounds(input_ids, self._begin(None, input_ids, *arguments, **options)[0])

    def naive_generate(self, input_ids: Any, *arguments: Any, **options: Any) -> Iterator[Any]:
        return _rounds(input_ids, self._begin(OFF, input_ids, *arguments, **options)[0])

    def _begin(
        self,
        speculation: Speculation | None,
        input_ids: Any,
        /,
        temperature: float = 0.0,
        top_p: float = 0.0,
        top_k: float = 0.0,
        max_new_tokens: int = 512,
        max_length: int = 2048,
        log: bool = False,
        is_llama3: bool = False,  # The build knows its stop tokens.
        seed: int | None = None,
    ) -> tuple[Reply, bool]:
        prompt = token_row(input_ids)
        if len(prompt) >= max_length:
            raise IngotError(f"The prompt has {len(prompt)} tokens, and max_length is {max_length}. Raise it.")
        sampling = replace(UNFILTERED, temperature=temperature, top_p=top_p or 1, top_k=int(top_k), seed=seed)
        max_tokens = min(max_new_tokens, max_length - len(prompt))
        return self._engine.generate(prompt, sampling, max_tokens=max_tokens, speculation=speculation), log


def _whole(input_ids: Any, reply: Reply, log: bool) -> Any:
    *earlier, length = _round_ends(reply)
    ids = _joined(input_ids, reply.token_ids)
    return (ids, length, len(earlier)) if log else ids


def _rounds(input_ids: Any, reply: Reply) -> Iterator[Any]:
    with closing(reply):
        for length in _round_ends(reply):
            yield _joined(input_ids, reply.token_ids[:length])


def _round_ends(reply: Reply) -> Iterator[int]:
    """Yield the reply's length after each round: a sampled token, and the draft tokens accepted after it."""
    for _ in reply.pieces():
        if reply.progress and reply.progress.token is not None and len(reply.drafted) > 1 and not reply.drafted[-1]:
            yield len(reply.drafted) - 1
    yield len(reply.drafted)


def _joined(input_ids: Any, new: list[int]) -> Any:
    rows = [token_row(input_ids) + new]
    return input_ids.new_tensor(rows) if hasattr(input_ids, "new_tensor") else np.array(rows, np.int64)
