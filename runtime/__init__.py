"""Runs Ingot builds. It needs neither torch nor the compiler."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runtime.ea_model import EaModel
    from runtime.engine import Engine
    from runtime.errors import IngotError
    from runtime.language_model import LanguageModel
    from runtime.reply import Reply
    from runtime.sampling import Sampling
    from runtime.speculation.settings import Speculation

__all__ = ["EaModel", "Engine", "IngotError", "LanguageModel", "Reply", "Sampling", "Speculation"]
_MODULES = {
    "EaModel": "ea_model",
    "Engine": "engine",
    "IngotError": "errors",
    "LanguageModel": "language_model",
    "Reply": "reply",
    "Sampling": "sampling",
    "Speculation": "speculation.settings",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that an export that hits the cache does not wait for NumPy and IREE."""
    if name not in _MODULES:
        raise AttributeError(f"module 'runtime' has no attribute {name!r}")
    return getattr(import_module(f"runtime.{_MODULES[name]}"), name)
