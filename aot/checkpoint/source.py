"""Finds a checkpoint: a local folder or GGUF file, or a Hugging Face download of only the files needed."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import constants, errors, hf_hub_download, snapshot_download

from aot.architectures.packings import check_packing, has_codes, method_of
from aot.architectures.pooling import MODULES_FILE, SETTINGS_FILES
from aot.architectures.registry import family_of, read_spec, text_fields
from aot.cache.keys import POOLING_FILES, SLOW_TOKENIZER_FILES, TOOL_TEMPLATE_FILE, folder_state
from aot.checkpoint.names import usual_name
from aot.progress import json_tqdm
from runtime.system import disk
from runtime.system.digests import file_state
from runtime.system.errors import OTHER_TEMP, DiskFull, IngotError
from runtime.system.files import BadFile, read_json

if TYPE_CHECKING:  # These take seconds to import, which a refusal should not.
    from aot.checkpoint.gguf_file import GgufFile
    from aot.checkpoint.reader import Checkpoint

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"
MCMOE_FILE = "qmodel.pt"
_SMALL_FILES = [
    *("config.json", "generation_config.json", "quantize_config.json", "chat_template.jinja", TOOL_TEMPLATE_FILE),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json"),
    *(MODULES_FILE, POOLING_FILES, *SETTINGS_FILES),
]


class _Unreachable(IngotError):
    """The hub could not be asked for a file, so it may or may not have one."""


@dataclass(frozen=True)
class CheckpointSource:
    name: str
    folder: Path
    revision: str | None  # None for a local checkpoint.
    gguf: GgufFile | None = None  # With one, `folder` is temporary and restates its settings.

    @staticmethod
    def open(name: str, *more_files: str) -> CheckpointSource:
        """Fetch all but the weights, so that a model can be refused before the long download."""
        if Path(name).is_absolute() and Path(name).is_file():
            from aot.checkpoint.gguf_file import GgufFile
            from aot.checkpoint.gguf_settings import write_settings

            with disk.writing(Path(tempfile.gettempdir()), OTHER_TEMP):
                file = GgufFile(Path(name))
                return CheckpointSource(name, write_settings(file), None, file)
        if Path(name).is_absolute():
            return CheckpointSource(name, Path(name), None)
        with _explained(name):
            folder = Path(snapshot_download(name, allow_patterns=[*_SMALL_FILES, *more_files], tqdm_class=json_tqdm()))
            if not (folder / "tokenizer.json").is_file():
                # The client warns if nothing matches, so one file that every model has is named too.
                wanted = ["config.json", *SLOW_TOKENIZER_FILES]
                snapshot_download(name, revision=folder.name, allow_patterns=wanted, tqdm_class=json_tqdm())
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

    def checkpoint(self) -> Checkpoint:
        """Open the weights, downloading them first if need be."""
        from aot.checkpoint import compressed, delta_nets, fp8, gptq_awq, mcmoe, mxfp4, stacked

        spec, settings = read_spec(self.folder, self.name), self.quantization_config
        if self.gguf:
            from aot.checkpoint.gguf_weights import GgufCheckpoint

            checkpoint: Checkpoint = GgufCheckpoint(self.gguf, spec)
        elif self._is_mcmoe:
            checkpoint = mcmoe.McMoeCheckpoint(self.folder / MCMOE_FILE)
        elif not settings:
            checkpoint = stacked.StackedCheckpoint(self.weight_files(), spec)
        elif not has_codes(settings):
            checkpoint = fp8.Fp8Checkpoint(self.weight_files(), spec, settings)
        elif method_of(settings) == "mxfp4":
            checkpoint = mxfp4.Mxfp4Checkpoint(self.weight_files(), spec)
        elif method_of(settings) == "compressed-tensors":
            checkpoint = compressed.CompressedCheckpoint(self.weight_files(), spec, settings)
        else:
            checkpoint = gptq_awq.GptqAwqCheckpoint(self.weight_files(), spec, settings)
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

    def weight_files(self) -> dict[Path, list[str]]:
        """Return each weight file, with the tensors that an index says it holds.

        The order is transformers': safetensors before pickles, and a single file before an index. Once the hub proves
        to be out of reach, the first kind that is wholly downloaded is taken.
        """
        unreachable = None
        for name in (each + ending for each in _WEIGHT_FILES for ending in ("", _INDEX)):
            if unreachable and not (self.folder / name).is_file():
                continue
            try:
                if path := self._fetch(name):
                    return self._shards(path) if name.endswith(_INDEX) else {path: []}
            except _Unreachable as error:
                unreachable = error
        raise unreachable or IngotError(
            f"{self.name} has no {' or '.join(_WEIGHT_FILES)}. To benchmark a config alone, add --random-weights."
        )

    def _shards(self, index: Path) -> dict[Path, list[str]]:
        weight_map = read_json(index).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise IngotError(f"{index} has no weight_map. Download it again.")
        weight_map = {tensor: file for tensor, file in weight_map.items() if usual_name(tensor) is not None}
        if not weight_map:
            raise IngotError(f"{index} lists no tensor of a text model. Download it again.")
        shards = {}
        for name in sorted(set(map(str, weight_map.values()))):
            is_name = Path(name).name == name and name.isprintable() and len(name.encode()) < 256
            if not (is_name and self._fetch(name)):
                raise BadFile(f"{index} lists the shard {name}, which is not beside it. Download it again.")
            shards[self.folder / name] = [tensor for tensor, file in weight_map.items() if file == name]
        return shards

    def _fetch(self, name: str) -> Path | None:
        if self.revision and not (self.folder / name).is_file():
            with _explained(self.name, is_optional=True):
                hf_hub_download(self.name, name, revision=self.revision, tqdm_class=json_tqdm())
        return self.folder / name if (self.folder / name).is_file() else None


@contextmanager
def _explained(name: str, is_optional: bool = False) -> Iterator[None]:
    """Turn the hub client's errors into ours. Its messages are long and can quote request headers."""
    get_access = f"at https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN."
    try:
        with disk.writing(Path(constants.HF_HUB_CACHE), "Make room, or set HF_HOME to a folder on another disk."):
            yield
    except DiskFull:
        raise
    except errors.HFValidationError:
        raise IngotError(f"Unknown model {name!r}: it is neither a folder nor a valid Hugging Face id.") from None
    except Exception as error:
        reply = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        status = reply.response.status_code if isinstance(reply, errors.HfHubHTTPError) else None
        if is_optional and status == 404:  # A mirror does not say, as the hub does, that only the file is missing.
            return
        if isinstance(reply, errors.GatedRepoError):
            message = f"{name} is gated. Accept its licence {get_access}"
        elif status in (401, 403, 404):
            message = (
                f"Hugging Face does not offer {name} (HTTP {status}). Check the spelling. If the model is gated or"
                f" private, ask for access {get_access}"
            )
        elif isinstance(error, OSError) and error.filename:
            raise  # The disk's fault, not the network's.
        else:
            cause = f"HTTP {status}" if status else type(reply or error).__name__
            message = f"Cannot download {name} ({cause}). Check the network and HF_HUB_OFFLINE, or give a local folder."
            if isinstance(error, errors.LocalEntryNotFoundError):
                raise _Unreachable(message) from None
        raise IngotError(message) from None
