"""Finds the models that Ollama keeps on this machine. Its files are only read."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runtime.format.sampling_ranges import check_defaults
from runtime.system.errors import IngotError
from runtime.system.files import BadFile, read_json, read_text, user_path

_USUAL_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama")  # Or a Linux service's.
_LAYER = "application/vnd.ollama.image."
_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")}
_SAMPLING["repeat_penalty"] = "repetition_penalty"


class OllamaModel(NamedTuple):
    name: str  # As `ollama list` prints it, but without `:latest`.
    manifest: Path

    def layers(self) -> dict[str, Path]:
        """Return its files by their kind, such as model, system and params."""
        layers, blobs = dict[str, Path](), self.manifest.parents[4] / "blobs"
        try:
            for each in read_json(self.manifest)["layers"]:
                if not re.fullmatch(r"sha256:[0-9a-f]{64}", each["digest"]):
                    raise ValueError
                layers.setdefault(each["mediaType"].removeprefix(_LAYER), blobs / each["digest"].replace(":", "-"))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise BadFile(f"{self.manifest} is not a manifest of Ollama's. Run `ollama pull {self.name}`.") from None
        return layers

    def weights(self) -> Path:
        """Return its GGUF file, unless that alone would be another model."""
        layers = self.layers()
        if changes := layers.keys() & {"adapter", "messages"}:
            raise BadFile(
                f"Ollama's {self.name} has its own {min(changes)}, which Ingot would leave out."
                " Name the model that it was created from."
            )
        if not os.path.isfile(layers.get("model", "")):
            raise BadFile(f"Ollama has no GGUF file of {self.name} here. Name the model's Hugging Face id instead.")
        return layers["model"]

    def system_prompt(self) -> str | None:
        return read_text(path) if (path := self.layers().get("system")) else None

    def sampling(self) -> dict[str, float]:
        """Return those of its parameters that Ingot has too, where they are in range."""
        stated = read_json(path) if (path := self.layers().get("params")) else {}
        sampling = {}
        for theirs in stated.keys() & _SAMPLING.keys():
            with suppress(IngotError):
                check_defaults({_SAMPLING[theirs]: stated[theirs]})
                sampling[_SAMPLING[theirs]] = stated[theirs]
        return dict(sorted(sampling.items()))


def models() -> list[OllamaModel]:
    given = os.environ.get("OLLAMA_MODELS")
    found = []
    for store in [given] if given else _USUAL_STORES:
        with suppress(OSError):  # It is another account's.
            paths = sorted((user_path(store).absolute() / "manifests").glob("*/*/*/*"))
            found += [OllamaModel(_name(*path.parts[-4:]), path) for path in paths if not path.name.startswith(".")]
    return found


def find(name: str) -> OllamaModel | None:
    wanted = name.lower().removesuffix(":latest")
    return next((each for each in models() if each.name.lower().removesuffix(":latest") == wanted), None)


def _name(host: str, owner: str, model: str, tag: str) -> str:
    """Without its tag, the name of another owner's model would be a Hugging Face id."""
    if "ollama" not in host.split("."):
        return f"{host}/{owner}/{model}:{tag}"
    return f"{model}:{tag}".removesuffix(":latest") if owner == "library" else f"{owner}/{model}:{tag}"
