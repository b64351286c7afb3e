"""Downloads from Hugging Face, with our own progress and errors in place of its client's."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    logging,
    snapshot_download,
)

from aot.architectures.registry import USE_A_FAMILY, gguf_model_type
from aot.catalog import builtin_rows
from aot.progress import download_bar
from runtime.system import disk
from runtime.system.advice import did_you_mean
from runtime.system.errors import DiskFull, IngotError

USUAL_TAG = "Q4_K_M"
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|MXFP4\w*)(?![a-z0-9])", re.IGNORECASE)


class Unreachable(IngotError):
    """The hub could not be asked for a file, so it may or may not have one."""


def snapshot(repository: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """Fetch the small files that match, and return their folder, whose name is the revision."""
    with _explained(repository):
        quiet = download_bar(None)
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[*patterns], tqdm_class=quiet))


def fetch(repository: str, folder: Path, name: str, is_optional: bool = False) -> None:
    """Download a file into a snapshot's folder, unless it is there."""
    if not (folder / name).is_file():
        with _explained(repository, is_optional):
            hf_hub_download(repository, name, revision=folder.name, tqdm_class=download_bar(name))


def fetch_gguf(repository: str, folder: Path, tag: str, other_weights: Sequence[str]) -> Path | None:
    """Download the files that `gguf_files` lists, and return the first."""
    files = gguf_files(repository, folder, tag, other_weights)
    for name in files:
        fetch(repository, folder, name)
    return folder / files[0] if files else None


def size_of(repository: str, revision: str, names: Sequence[str]) -> int:
    with _explained(repository):
        return sum(get_hf_file_metadata(hf_hub_url(repository, name, revision=revision)).size or 0 for name in names)


def gguf_files(repository: str, folder: Path, tag: str, other_weights: Sequence[str]) -> list[str]:
    """Return the files of the GGUF model that a tag picks.

    With no tag, there are none unless the repository has GGUF files and none of `other_weights`.
    """
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    if not tag and {*names} & {*other_weights}:
        return []
    architecture = None
    try:
        with _explained(repository):
            info = HfApi().model_info(repository, revision=folder.name)
        names, architecture = [each.rfilename for each in info.siblings or ()], (info.gguf or {}).get("architecture")
    except IngotError:  # What has been downloaded may do.
        if tag and not _matching(_models(names), tag):
            raise
    models = _models(names)
    if not tag and (not models or {*names} & {*other_weights}):
        return []
    if architecture not in (None, "clip") and not gguf_model_type(architecture, False):  # Before the long download.
        raise IngotError(f"{repository} has the architecture {architecture!r:.100}. {USE_A_FAMILY}")
    return models[_choose(repository, models, tag or USUAL_TAG)]


def _models(names: Sequence[str]) -> dict[str, list[str]]:
    """Return each GGUF model's files, under the name that it would have in one piece."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.lower().endswith(".gguf") and "mmproj" not in name.lower() and not name.startswith(("/", "../")):
            models.setdefault(_PART.sub("", name), []).append(name)
    return {whole: [whole] if whole in files else files for whole, files in models.items()}


def _tag_of(name: str) -> str:
    tags = [each[0] for each in _TAG.finditer(PurePosixPath(name).name)]
    return tags[-1] if tags else name


def _matching(models: dict[str, list[str]], tag: str) -> list[str]:
    """Return the models that have this file name, or else this tag."""
    wanted = _PART.sub("", tag).lower()
    by_name = [each for each in models if wanted in (each.lower(), PurePosixPath(each).name.lower())]
    return by_name or [each for each in models if _tag_of(each).lower() == wanted]


def _choose(repository: str, models: dict[str, list[str]], tag: str) -> str:
    if not models:
        raise IngotError(f"{repository} has no GGUF files. Leave :{tag} out, or name a repository of them.")
    if len(found := _matching(models, tag)) == 1:
        return found[0]
    offered = list(dict.fromkeys(found or map(_tag_of, models)))
    cause = f"several files of {tag}" if found else f"no {tag}"
    raise IngotError(
        f"{repository} has {cause}. Give one of these, as in {repository}:{offered[0]}: {', '.join(offered)}."
    )


@contextmanager
def _explained(name: str, is_optional: bool = False) -> Iterator[None]:
    """Turn the hub client's errors into ours. Its messages are long and can quote request headers."""
    get_access = f"at https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN."
    logging.set_verbosity_error()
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
            close = did_you_mean(name, (row.hf_model_name for row in builtin_rows().values() if row.model != name))
            start = f"There is no folder {name}, and" if os.path.isdir(name.partition("/")[0]) else ""
            message = (
                f"{start} Hugging Face does not offer {name} (HTTP {status}).{close} Check the spelling. If"
                f" the model is gated or private, ask for access {get_access}"
            ).lstrip()
        elif isinstance(error, OSError) and error.filename:
            raise  # The disk's fault, not the network's.
        else:
            cause = f"HTTP {status}" if status else type(reply or error).__name__
            message = f"Cannot download {name} ({cause}). Check the network and HF_HUB_OFFLINE, or give a local folder."
            if isinstance(error, errors.LocalEntryNotFoundError):
                raise Unreachable(message) from None
        raise IngotError(message) from None
