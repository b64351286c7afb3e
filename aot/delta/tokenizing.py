"""A fine-tune's tokenizer and template, as a delta keeps them."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from aot.catalog import Row
from aot.tokenizer import read_text_settings, read_tokenizer
from runtime.files import BadFile, read_json
from runtime.manifest import TOKENIZER_FILE, TextSettings

_ADDED_FILE, _SETTINGS_FILE = "added_tokens.json", "tokenizer_config.json"
_FLAGS = ("lstrip", "rstrip", "normalized", "single_word", "special")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (TOKENIZER_FILE, _SETTINGS_FILE, _ADDED_FILE))


def write_text(folder: Path, row: Row, base_folder: Path, draft: Path) -> TextSettings | None:
    """Of the tokenizer in `folder`, if it has one."""
    if not has_tokenizer(folder):
        return None
    is_whole = (folder / TOKENIZER_FILE).is_file() or not (base_folder / TOKENIZER_FILE).is_file()
    tokenizer = read_tokenizer(folder if is_whole else base_folder)
    assert tokenizer
    if not is_whole:
        _add_tokens(tokenizer, folder)
    tokenizer.save(str(draft / TOKENIZER_FILE), pretty=False)
    return read_text_settings(folder, tokenizer, row)


def _add_tokens(tokenizer: Tokenizer, folder: Path) -> None:
    """Many fine-tunes have only SentencePiece's file, which is their base's, and a list of the tokens that they add."""
    advice = (
        f"Have transformers write its {TOKENIZER_FILE}: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
    )
    listed, settings = (read_json(folder / name, optional=True) for name in (_ADDED_FILE, _SETTINGS_FILE))
    try:
        added: dict[int, Any] = {int(token): {"content": content, "special": True} for content, token in listed.items()}
        added |= {int(token): each for token, each in (settings.get("added_tokens_decoder") or {}).items()}
        for token, each in sorted(added.items()):
            if tokenizer.token_to_id(each["content"]) is None:
                tokenizer.add_tokens(
                    [AddedToken(each["content"], **{name: each[name] for name in _FLAGS if name in each})]
                )
            if tokenizer.token_to_id(each["content"]) != token:
                raise BadFile(f"The tokenizer in {folder} is more than its base's with added tokens. {advice}")
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise BadFile(f"The added tokens in {folder} cannot be read ({error}). {advice}") from error
