"""An embedding model's vectors: its step's hidden states, pooled as sentence-transformers does."""

from collections.abc import Callable, Sequence

import numpy as np

from runtime.engine.engine import Engine
from runtime.engine.prompts import Prompts
from runtime.engine.tenant_registry import Tenant
from runtime.scheduler.kv_cache import common_prefix_length
from runtime.scheduler.request import PoolingRequest
from runtime.scheduler.sampling import Floats
from runtime.system.errors import IngotError, PromptTooLong
from runtime.text.template import exchange, system_messages

_POOLERS: dict[str, Callable[[Floats], Floats]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.mean(0, np.float64),
    "mean_sqrt_len_tokens": lambda states: states.sum(0, np.float64) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}


class Embedder:
    """Makes the requests for one tenant's embeddings, each of `dimensions` numbers or else of the model's own."""

    def __init__(self, engine: Engine, tenant: Tenant, dimensions: int | None = None) -> None:
        if not (pooling := engine.manifest.pooling):
            raise IngotError(f"{tenant.name} is not an embedding model. Use one such as Qwen/Qwen3-Embedding-0.6B.")
        self._engine, self._tenant, self._pooling, self._dimensions = engine, tenant, pooling, dimensions
        self._hidden_size = engine.manifest.shape.hidden_size
        self.width = len(pooling.modes) * self._hidden_size
        self._max_tokens = min(engine.limits.per_sequence, pooling.max_tokens or engine.limits.per_sequence)
        if (dimensions or 0) > self.width:
            raise IngotError(f"dimensions is {dimensions}, but this model has {self.width}. Ask for at most that.")

    def request(self, text: str | list[int], scope: str | None, truncate: bool = False) -> PoolingRequest:
        """Return a request that has not been submitted yet. One that is too long is refused, or else truncated."""
        prompts = self._tenant.prompts.unlimited if truncate else self._tenant.prompts
        tokens = self._encode(prompts, text) if isinstance(text, str) else prompts.checked(text)
        if len(tokens) > self._max_tokens:
            if not truncate:
                raise PromptTooLong(f"An input has {len(tokens)} tokens, but may have {self._max_tokens}. Split it.")
            # What follows every text stays, since the end-of-text token may be the one that is pooled.
            ending = common_prefix_length(*(self._encode(prompts, each)[::-1] for each in "az"))
            del tokens[self._max_tokens - ending : len(tokens) - ending]
        sequence = self._engine.scheduler.new_sequence(self._tenant.key, has_owner=False, scope=scope)
        return PoolingRequest(tokens, sequence, self._pool)

    def _encode(self, prompts: Prompts, text: str) -> list[int]:
        if self._pooling.uses_chat_template:
            return prompts.finished_chat([*system_messages(self._pooling.prompt or None), *exchange(text)])
        return prompts.text(self._pooling.prompt + text, add_special=True)

    def _pool(self, slots: Sequence[int]) -> Floats:
        needed = slots[-1:] if self._pooling.modes == ["lasttoken"] else slots
        states = self._engine.step.keep_states()[needed, : self._hidden_size]
        vector = np.concatenate([_POOLERS[mode](states) for mode in self._pooling.modes])[: self._dimensions]
        if not np.isfinite(vector).all():
            raise IngotError("The model's output is not finite. f16 may have overflowed: export with --precision f32.")
        if self._pooling.normalize:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        return vector[: self._dimensions or self._pooling.truncate_dim].astype(np.float32)
