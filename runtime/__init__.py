"""Runs Ingot builds. It needs neither torch nor the compiler."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runtime.compat.ea_model import EaModel
    from runtime.compat.language_model import LanguageModel
    from runtime.engine.engine import Engine
    from runtime.engine.reply import Reply
    from runtime.scheduler.sampling import Sampling
    from runtime.scheduler.speculation.settings import Speculation
    from runtime.system.errors import IngotError
    from runtime.text.thoughts import Thinking

__all__ = ["EaModel", "Engine", "IngotError", "LanguageModel", "Reply", "Sampling", "Speculation", "Thinking"]
_MODULES = {
    "EaModel": "compat.ea_model",
    "Engine": "engine.engine",
    "IngotError": "system.errors",
    "LanguageModel": "compat.language_model",
    "Reply": "engine.reply",
    "Sampling": "scheduler.sampling",
    "Speculation": "scheduler.speculation.settings",
    "Thinking": "text.thoughts",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that an export that hits the cache does not wait for NumPy and IREE."""
    if name not in _MODULES:
        raise AttributeError(f"module 'runtime' has no attribute {name!r}")
    return getattr(import_module(f"runtime.{_MODULES[name]}"), name)
