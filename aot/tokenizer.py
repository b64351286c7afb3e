"""Gathers a checkpoint's tokenizer, chat template and stop tokens from the several files that may hold them."""

from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from aot.catalog import Row
from aot.generation_config import read_sampling
from aot.keys import TOOL_TEMPLATE_FILE
from aot.progress import say
from runtime.files import BadFile, read_json, read_text
from runtime.manifest import TOKENIZER_FILE, TextSettings


def read_tokenizer(folder: Path) -> Tokenizer | None:
    path = folder / TOKENIZER_FILE
    if not path.is_file():
        if any((folder / name).exists() for name in ("tokenizer.model", "tokenizer_config.json", "vocab.json")):
            raise BadFile(
                f"{folder} has no {TOKENIZER_FILE}. transformers can write one from other tokenizer files:"
                " AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
            )
        say(f"{folder} has no tokenizer, so the build will take only token ids.")
        return None
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise BadFile(f"{path} is damaged ({error}). Download it again.") from error
    tokenizer.no_truncation()  # Some files keep their training settings, which would cut or pad a prompt silently.
    tokenizer.no_padding()
    return tokenizer


def read_text_settings(folder: Path, tokenizer: Tokenizer | None, row: Row) -> TextSettings:
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    named = read_json(folder / "special_tokens_map.json", optional=True) | {k: v for k, v in settings.items() if v}
    special = {
        name: _text(token.get("content") if isinstance(token, dict) else token, folder, name)
        for name in ("bos_token", "eos_token", "unk_token", "pad_token")
        if (token := named.get(name))
    }
    stops = set(row.stop_token)
    for path in (folder / "config.json", folder / "generation_config.json"):
        ids = read_json(path, optional=True).get("eos_token_id")
        for each in ids if isinstance(ids, list) else [] if ids is None else [ids]:
            if type(each) is not int:
                raise BadFile(f"{path}: eos_token_id is {ids!r}. Set it to a token id or a list of them.")
            stops.add(each)
    if tokenizer and (end := tokenizer.token_to_id(special.get("eos_token", ""))) is not None:
        stops.add(end)
    template = _template(folder, settings) or row.chat_template
    return TextSettings(template, special, sorted(stops), row.system_prompt, read_sampling(folder) | row.sampling)


def _text(value: object, folder: Path, name: str) -> str:
    if not isinstance(value, str):
        raise BadFile(f"The tokenizer's settings in {folder} have a damaged {name}. Download them again.")
    return value


def _template(folder: Path, settings: dict[str, Any]) -> str | None:
    """Some models have a second template for chats with tools. The two become one."""
    given = settings.get("chat_template")
    entries = given if isinstance(given, list) else [{"name": "default", "template": given}] * bool(given)
    pairs = ([isinstance(each, dict) and each.get(field) for field in ("name", "template")] for each in entries)
    read = partial(_text, folder=folder, name="chat_template")
    named = {read(name): read(text) for name, text in pairs if text is not None}
    for name, file in [("default", "chat_template.jinja"), ("tool_use", TOOL_TEMPLATE_FILE)]:
        if (folder / file).is_file():
            named[name] = read_text(folder / file)
    if not (named.get("default") and named.get("tool_use")):
        return named.get("default")
    # Jinja drops the line break that ends a template, and the one that follows a tag.
    with_tools, without = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"
