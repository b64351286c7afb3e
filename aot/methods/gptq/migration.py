"""Finds a calibration that Ingot 0.1.0 stored, finished or not, and gives it its name by content.

That release named one by its files' times, its own source code, and its reading of the tokenizer's settings. The name
can only be found by reading them in the same way, so this file does not use `read_text_settings`.
"""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from aot.cache import keys, provenance, store
from aot.calibration import passages
from aot.catalog import Row
from aot.checkpoint.source import CheckpointSource
from aot.checkpoint.tokenizer import read_tokenizer_file
from aot.methods.gptq import keying, text
from runtime.format.spec import ModelSpec
from runtime.system.atomic import atomic_remove
from runtime.system.errors import IngotError
from runtime.system.files import read_json, read_text

_METHOD_VERSION = 1  # The `keying.VERSION` that the release's codes are of.
_CODE_VERSION = "74d972116ed6e675"
_CONFIG_FIELDS = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
head_dim rms_norm_eps tie_word_embeddings qkv_bias o_bias qk_norm max_position_embeddings sliding_window
rope_frequencies num_local_experts num_experts_per_tok"""


def adopt(
    entry: Path, source: CheckpointSource, spec: ModelSpec, row: Row, file: Path | None, rounding: keying.Rounding
) -> None:
    """Rename the release's calibration of these inputs to `entry`, if there is one. The caller holds its lock.

    `file` is the calibration text, or None if the model writes its own.
    """
    if keying.VERSION != _METHOD_VERSION or entry.exists() or not _has_unrecorded(entry.parent):
        return
    try:
        text_inputs = _text_inputs(source.folder, spec, row, file)
    except IngotError:  # The release would have refused these inputs.
        return
    old = entry.with_name(keys.key(source.identity, _config(spec), text_inputs, *rounding, _CODE_VERSION))
    with store.lock_entry(old):
        progress = store.unfinished(entry)
        if old.exists():
            old.rename(entry)
        elif store.unfinished(old).exists() and not any(progress.glob("*.safetensors")):
            atomic_remove(progress)
            store.unfinished(old).rename(progress)


def _config(spec: ModelSpec) -> str:
    """Return the repr of the release's ModelConfig."""
    config = spec.to_config() | {"rope_frequencies": spec.layers[0].attention.inv_freq}
    return f"ModelConfig({', '.join(f'{name}={config[name]!r}' for name in _CONFIG_FIELDS.split())})"


def _has_unrecorded(folder: Path) -> bool:
    entries = (path.with_name(path.name.removesuffix(store.UNFINISHED_MARK)) for path in folder.glob("*"))
    return any(not provenance.record_path(each).exists() for each in entries)


def _text_inputs(folder: Path, spec: ModelSpec, row: Row, file: Path | None) -> object:
    tokenizer = read_tokenizer_file(folder)
    if file:
        count, length = text.size(spec)
        return passages.cut(file, tokenizer, count, length)[:, :length].tolist()
    return tokenizer and tokenizer.to_str(), _text_settings(folder, tokenizer, row)


def _text_settings(folder: Path, tokenizer: Tokenizer | None, row: Row) -> str:
    """Return the repr of the release's TextSettings."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    named = read_json(folder / "special_tokens_map.json", optional=True)
    named |= {name: value for name, value in settings.items() if value}
    special = {
        name: token["content"] if isinstance(token, dict) else token
        for name in ("bos_token", "eos_token", "unk_token", "pad_token")
        if (token := named.get(name))
    }
    stops = [*row.stop_token, tokenizer and tokenizer.token_to_id(special.get("eos_token", ""))]
    for name in ("config.json", "generation_config.json"):
        ids = read_json(folder / name, optional=True).get("eos_token_id")
        stops += ids if isinstance(ids, list) else [ids]
    template = _template(folder, settings) or row.chat_template
    return (
        f"TextSettings(chat_template={template!r}, special_tokens={special!r},"
        f" stop_tokens={sorted({each for each in stops if each is not None})!r}, system_prompt={row.system_prompt!r})"
    )


def _template(folder: Path, settings: dict[str, Any]) -> str | None:
    given = settings.get("chat_template")
    entries = given if isinstance(given, list) else [{"name": "default", "template": given}]
    named = {each["name"]: str(each["template"]) for each in entries if each.get("template")}
    for name, file in [("default", "chat_template.jinja"), ("tool_use", keys.TOOL_TEMPLATE_FILE)]:
        if (folder / file).is_file():
            named[name] = read_text(folder / file)
    if not (named.get("default") and named.get("tool_use")):
        return named.get("default")
    with_tools, without = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"
