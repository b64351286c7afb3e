"""Reads what sentence-transformers saves beside a decoder to make it an embedding model."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field, PositiveInt

from aot.cache.keys import POOLING_FILES
from runtime.format.manifest import POOLING_MODES, Pooling
from runtime.system.files import BadFile, parse_json, read_json, read_text
from runtime.system.validation import StrictModel, validate

MODULES_FILE = "modules.json"
SETTINGS_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")
_OLDER_NAMES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")


class _Settings(StrictModel):
    """The fields of all its files."""

    model_config = ConfigDict(extra="ignore", defer_build=True)

    pooling_mode: list[Literal[POOLING_MODES]]  # type: ignore[valid-type]
    include_prompt: bool = True
    max_seq_length: PositiveInt | None = None
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    modality_config: dict[str, dict[str, Any]] = Field(default_factory=dict)
    processing_kwargs: dict[str, Any] | None = Field(None, max_length=0, description="empty")
    do_lower_case: Literal[False] = False
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


def read_pooling(folder: Path, name: str) -> Pooling | None:
    """Return the checkpoint's pooling, or None if sentence-transformers did not save it."""
    if not (folder / MODULES_FILE).is_file():
        return None
    try:
        modules = parse_json(read_text(folder / MODULES_FILE))
        kinds = [each["type"].rpartition(".")[2] for each in modules]
        paths = [str(each["path"]) for each in modules]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise BadFile(f"{MODULES_FILE} of {name} is not a list of modules. Download it again.") from error
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise BadFile(
            f"{name} has the modules {', '.join(kinds):.200}. Use a model with only a Transformer, a Pooling and"
            " perhaps a Normalize."
        )
    pooling_file = f"{paths[1]}/config.json"
    if paths[0] or not (
        fnmatchcase(pooling_file, POOLING_FILES) and folder / pooling_file in folder.glob(POOLING_FILES)
    ):
        raise BadFile(f"{name} does not have its model at the top and its pooling in 1_Pooling. Save it again.")
    fields: dict[str, Any] = {}
    for each in (*SETTINGS_FILES, pooling_file):
        fields |= read_json(folder / each, optional=True)
    older = [new for new, old in zip(POOLING_MODES, _OLDER_NAMES, strict=True) if fields.get(f"pooling_mode_{old}")]
    modes = fields.get("pooling_mode") or older or "mean"
    fields["pooling_mode"] = [modes] if isinstance(modes, str) else modes
    settings = validate(_Settings, fields, f"The sentence-transformers settings of {name}")
    prompt = (settings.prompts or {}).get(settings.default_prompt_name or "") or ""
    if prompt and not settings.include_prompt:
        raise BadFile(f"{name} leaves its default prompt out of the pooling. Remove its default_prompt_name.")
    longest = read_json(folder / "tokenizer_config.json", optional=True).get("model_max_length")
    max_tokens = settings.max_seq_length or (longest if type(longest) is int and 0 < longest < 2**31 else None)
    is_chat = "message" in settings.modality_config
    return Pooling(settings.pooling_mode, "Normalize" in kinds, max_tokens, prompt, is_chat, settings.truncate_dim)
