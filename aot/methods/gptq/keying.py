"""Names a calibration by the contents of its inputs and the method's version, so that nothing else starts one again."""

from collections.abc import Callable
from typing import NamedTuple

from tokenizers import Tokenizer

from aot.cache import keys
from aot.checkpoint.source import CheckpointSource
from aot.methods.experts.allocation import ExpertBudget
from aot.model.decoder import Plan
from aot.progress import stopwatch
from runtime.format.manifest import TextSettings
from runtime.format.spec import ModelSpec
from runtime.system.digests import file_sha256
from runtime.system.errors import IngotError
from runtime.system.receipts import cached_check

# Raise it when the same inputs would give other codes, or the files in a calibration's folder change their meaning.
# That costs users hours. tests/aot/methods/test_calibration_version.py holds this version's output.
VERSION = 2


class Rounding(NamedTuple):
    """The options that decide a calibration's formats."""

    quantization: str
    limits: tuple[float, bool, list[str]] | None  # With --bits: those, whether there are tenants, the sparse Linears.
    given: Plan
    for_experts: ExpertBudget | None


def calibration_key(weights_hash: str, spec: ModelSpec, text: object, rounding: Rounding) -> str:
    """Return a calibration's name. `text` is the tokens of a file, or else `writer_inputs`."""
    return keys.key("calibration", VERSION, weights_hash, spec.to_config(), text, rounding)


def writer_inputs(tokenizer: Tokenizer | None, settings: TextSettings) -> object:
    """Return what, besides the weights, decides the kind of text that a model writes for itself."""
    vocabulary = tokenizer and tokenizer.get_vocab(with_added_tokens=False)
    return vocabulary, settings.chat_template, settings.system_prompt


class HashedWeights:
    """The hash of a checkpoint's weight files, which does not depend on their place, names, times or revision."""

    def __init__(self, source: CheckpointSource, before_download: Callable[[], None]) -> None:
        def download_and_hash() -> str:
            before_download()
            return self._hash()

        self._source = source
        self._state = source.identity
        if source.revision:  # Its files never change, and may have been deleted since they were hashed.
            self.hash = cached_check(download_and_hash, "weights", VERSION, source.name, source.revision)
        else:
            self.hash = self._hash()

    def check_unchanged(self) -> None:
        """Refuse to go on if the weights were replaced, since work on them would be kept under the old ones' key."""
        state = self._source.identity
        if state != self._state and self._hash() != self.hash:
            raise IngotError(f"The weights of {self._source.name} changed during the calibration. Export it again.")
        self._state = state

    def _hash(self) -> str:
        paths = self._source.weight_paths()
        with stopwatch("Hashing the checkpoint"):
            return keys.key(sorted(map(file_sha256, paths)), self._source.quantization_config)
