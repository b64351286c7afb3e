"""Finds a checkpoint: a local folder or GGUF file, or a Hugging Face download of only the files needed."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aot.architectures.packings import check_packing, has_codes, method_of
from aot.architectures.pooling import MODULES_FILE, SETTINGS_FILES
from aot.architectures.registry import family_of, read_spec, text_fields
from aot.cache.keys import POOLING_FILES, SLOW_TOKENIZER_FILES, TOOL_TEMPLATE_FILE, folder_state
from aot.checkpoint import hub
from aot.checkpoint.names import Rename, usual_name
from runtime.system import disk
from runtime.system.digests import file_state
from runtime.system.errors import OTHER_TEMP, IngotError
from runtime.system.files import BadFile, read_json

if TYPE_CHECKING:  # These take seconds to import, which a refusal should not.
    from aot.checkpoint.gguf_file import GgufFile
    from aot.checkpoint.reader import Checkpoint

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"
_WEIGHTS_AND_INDEXES = [each + ending for each in _WEIGHT_FILES for ending in ("", _INDEX)]
MCMOE_FILE = "qmodel.pt"
_SMALL_FILES = [
    *("config.json", "generation_config.json", "quantize_config.json", "chat_template.jinja", TOOL_TEMPLATE_FILE),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json"),
    *(MODULES_FILE, POOLING_FILES, *SETTINGS_FILES),
]


@dataclass(frozen=True)
class CheckpointSource:
    name: str
    folder: Path
    revision: str | None  # None for a local checkpoint.
    gguf: GgufFile | None = None  # With one, `folder` is temporary and restates its settings.

    @staticmethod
    def open(name: str, *more_files: str) -> CheckpointSource:
        """Fetch all but the weights, so that a model can be refused before the long download. GGUF comes whole."""
        if Path(name).is_absolute():
            is_gguf = Path(name).is_file()
            return _of_gguf(name, Path(name), None) if is_gguf else CheckpointSource(name, Path(name), None)
        repository, _, tag = name.partition(":")
        folder = hub.snapshot(repository, [] if tag else [*_SMALL_FILES, *more_files])
        if path := hub.fetch_gguf(repository, folder, tag, [*_WEIGHTS_AND_INDEXES, MCMOE_FILE]):
            return _of_gguf(name, path, folder.name)
        if not (folder / "tokenizer.json").is_file():
            hub.snapshot(name, SLOW_TOKENIZER_FILES, folder.name)
        return CheckpointSource(name, folder, folder.name)

    @property
    def identity(self) -> object:
        """A cache key for the weights alone, so that a new template or tokenizer does not have them packed again."""
        if self.gguf:
            return self.name, [file_state(path) for path in self.gguf.paths]
        state = self.revision or folder_state(self.folder, (".safetensors", ".bin", ".pt", _INDEX))
        return self.name, state, self.quantization_config

    @property
    def quantized_as(self) -> str | None:
        if self.gguf:
            return "GGUF" if self.gguf.is_quantized else None
        if self._is_mcmoe:
            return "MC-MoE"
        settings = self.quantization_config
        if not (settings and has_codes(settings)):
            return None
        return method if (method := method_of(settings)) == "compressed-tensors" else method.upper()

    def checkpoint(self, rename: Rename = usual_name) -> Checkpoint:
        """Open the weights, downloading them first if need be. `rename` picks the tensors of transformers' layouts."""
        from aot.checkpoint import compressed, delta_nets, fp8, gptq_awq, mcmoe, mxfp4, stacked

        spec, settings = read_spec(self.folder, self.name), self.quantization_config
        if self.gguf:
            from aot.checkpoint.gguf_weights import GgufCheckpoint

            checkpoint: Checkpoint = GgufCheckpoint(self.gguf, spec)
        elif self._is_mcmoe:
            checkpoint = mcmoe.McMoeCheckpoint(self.folder / MCMOE_FILE)
        elif not settings:
            checkpoint = stacked.StackedCheckpoint(self.weight_files(rename), spec, rename)
        elif not has_codes(settings):
            checkpoint = fp8.Fp8Checkpoint(self.weight_files(rename), spec, settings, rename)
        elif method_of(settings) == "mxfp4":
            checkpoint = mxfp4.Mxfp4Checkpoint(self.weight_files(), spec)
        elif method_of(settings) == "compressed-tensors":
            checkpoint = compressed.CompressedCheckpoint(self.weight_files(rename), spec, settings, rename)
        else:
            checkpoint = gptq_awq.GptqAwqCheckpoint(self.weight_files(rename), spec, settings, rename)
        checkpoint.split_by_layer(spec)
        delta_nets.offer_usual_layout(checkpoint, spec)
        if family_of(self.folder).fused_projections:
            checkpoint.split_fused(spec)
        return checkpoint

    @property
    def _is_mcmoe(self) -> bool:
        return (self.folder / MCMOE_FILE).is_file()

    @property
    def quantization_config(self) -> dict[str, Any]:
        """The settings of a quantized checkpoint. AutoGPTQ once kept them in a file of their own."""
        if stated := text_fields(read_json(self.folder / "config.json")).get("quantization_config"):
            return dict(stated)
        path = self.folder / "quantize_config.json"
        settings = read_json(path, optional=True)
        if settings:
            settings["quant_method"] = "gptq"
            check_packing(settings, str(path))
        return settings

    def weight_paths(self) -> list[Path]:
        """Return the files that `checkpoint` reads, downloading them first if need be."""
        if self.gguf:
            return self.gguf.paths
        return [self.folder / MCMOE_FILE] if self._is_mcmoe else list(self.weight_files())

    def weight_files(self, rename: Rename = usual_name) -> dict[Path, list[str]]:
        """Return each weight file, with the tensors that an index says it holds.

        The order is transformers': safetensors before pickles, and a single file before an index. Once the hub proves
        to be out of reach, the first kind that is wholly downloaded is taken.
        """
        unreachable = None
        for name in _WEIGHTS_AND_INDEXES:
            if unreachable and not (self.folder / name).is_file():
                continue
            try:
                if path := self._fetch(name):
                    return self._shards(path, rename) if name.endswith(_INDEX) else {path: []}
            except hub.Unreachable as error:
                unreachable = error
        raise unreachable or IngotError(
            f"{self.name} has no {' or '.join(_WEIGHT_FILES)}. To benchmark a config alone, add --random-weights."
        )

    def _shards(self, index: Path, rename: Rename) -> dict[Path, list[str]]:
        weight_map = read_json(index).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise IngotError(f"{index} has no weight_map. Download it again.")
        weight_map = {tensor: file for tensor, file in weight_map.items() if rename(tensor) is not None}
        if not weight_map:
            wanted = "a text model. Download it again" if rename is usual_name else "a multi-token head. Leave it out"
            raise IngotError(f"{index} lists no tensor of {wanted}.")
        shards = {}
        for name in sorted(set(map(str, weight_map.values()))):
            is_name = Path(name).name == name and name.isprintable() and len(name.encode()) < 256
            if not (is_name and self._fetch(name)):
                raise BadFile(f"{index} lists the shard {name}, which is not beside it. Download it again.")
            shards[self.folder / name] = [tensor for tensor, file in weight_map.items() if file == name]
        return shards

    def _fetch(self, name: str) -> Path | None:
        if self.revision:
            hub.fetch(self.name, self.folder, name, is_optional=True)
        return self.folder / name if (self.folder / name).is_file() else None


def size_to_download(name: str) -> int:
    """Return the bytes of a GGUF model that `CheckpointSource.open` would have to download, or 0."""
    if Path(name).is_absolute():
        return 0
    repository, _, tag = name.partition(":")
    folder = hub.snapshot(repository, [])
    files = hub.gguf_files(repository, folder, tag, [*_WEIGHTS_AND_INDEXES, MCMOE_FILE])
    return 0 if all((folder / each).is_file() for each in files) else hub.size_of(repository, folder.name, files)


def _of_gguf(name: str, path: Path, revision: str | None) -> CheckpointSource:
    from aot.checkpoint.gguf_file import GgufFile
    from aot.checkpoint.gguf_settings import write_settings

    with disk.writing(Path(tempfile.gettempdir()), OTHER_TEMP):
        file = GgufFile(path)
        return CheckpointSource(name, write_settings(file), revision, file)
