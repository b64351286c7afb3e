"""Gathers a checkpoint's tokenizer, chat template and stop tokens from the several files that may hold them."""

from pathlib import Path

from tokenizers import Tokenizer

from aot.architectures.registry import text_fields
from aot.cache.keys import TOOL_TEMPLATE_FILE
from aot.catalog import Row
from aot.checkpoint.generation_config import read_sampling
from aot.checkpoint.sentence_piece import SENTENCE_PIECE_FILE, read_sentence_piece
from aot.checkpoint.tokenizer_config import SETTINGS_FILE, TokenizerConfig
from aot.progress import say
from runtime.format.manifest import TOKENIZER_FILE, TextSettings
from runtime.system.files import BadFile, read_json, read_text
from runtime.text.vocabulary import check_vocabulary


def has_vocabulary(folder: Path) -> bool:
    """Whether the folder has a file that a whole tokenizer can be read from."""
    return any((folder / name).is_file() for name in (TOKENIZER_FILE, SENTENCE_PIECE_FILE))


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """Return a tokenizer that gives the ids that transformers does for this folder, or None if it has none."""
    if not has_vocabulary(folder):
        _refuse_other_files(folder)
        say(f"{folder} has no tokenizer, so the build will take only token ids.")
        return None
    config = TokenizerConfig(folder)
    tokenizer = read_tokenizer_file(folder)
    if tokenizer is None:
        spellings = {token: each.content for token, each in config.listed_tokens().items()}
        tokenizer = read_sentence_piece(folder / SENTENCE_PIECE_FILE, config.settings, spellings)
    config.apply_class(tokenizer)
    config.add_tokens(tokenizer, match_raw_text=config.is_converted)
    return tokenizer


def read_tokenizer_file(folder: Path) -> Tokenizer | None:
    """Return the folder's tokenizer.json as it is, without what the files beside it change."""
    path = folder / TOKENIZER_FILE
    if not path.is_file():
        return None
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise BadFile(f"{path} is damaged ({error}). Download it again.") from error
    tokenizer.no_truncation()  # Some files keep their training settings, which would cut or pad a prompt silently.
    tokenizer.no_padding()
    return tokenizer


def _refuse_other_files(folder: Path) -> None:
    if all((folder / name).is_file() for name in ("vocab.json", "merges.txt")):
        raise BadFile(
            f"{folder} has no {TOKENIZER_FILE}. transformers can write one from its vocab.json and merges.txt: in a"
            " copy of the model's folder, run AutoTokenizer.from_pretrained('.').save_pretrained('.')."
        )
    if any((folder / name).exists() for name in (SETTINGS_FILE, "vocab.json")):
        raise BadFile(
            f"{folder} has no {TOKENIZER_FILE} or {SENTENCE_PIECE_FILE}. Put one in a copy of the model's folder:"
            " its own, or that of the model that it was tuned from."
        )


def read_text_settings(folder: Path, tokenizer: Tokenizer | None, row: Row) -> TextSettings:
    """Return the folder's template, stop tokens and sampling. A tokenizer that does not fit its model is refused."""
    config = TokenizerConfig(folder)
    special = {name: each.content for name, each in config.named_tokens(tokenizer).items()}
    stops = set(row.stop_token)
    for path in (folder / "config.json", folder / "generation_config.json"):
        fields = read_json(path, optional=True)
        ids = fields.get("eos_token_id", text_fields(fields).get("eos_token_id"))
        for each in ids if isinstance(ids, list) else [] if ids is None else [ids]:
            if type(each) is not int:
                raise BadFile(f"{path}: eos_token_id is {ids!r}. Set it to a token id or a list of them.")
            stops.add(each)
    eos = tokenizer.token_to_id(special.get("eos_token", "")) if tokenizer else None
    if eos is not None:
        stops.add(eos)
    template = row.forced_template or _template(config) or row.chat_template
    text = TextSettings(template, special, sorted(stops), row.system_prompt, read_sampling(folder) | row.sampling)
    vocab_size = text_fields(read_json(folder / "config.json", optional=True)).get("vocab_size")
    if tokenizer and isinstance(vocab_size, int):
        check_vocabulary(row.hf_model_name, tokenizer, text, vocab_size)
    return text


def _template(config: TokenizerConfig) -> str | None:
    """Return the chat template. If the model has a second one for chats with tools, the two become one."""
    of_processor = read_json(config.folder / "chat_template.json", optional=True)  # A multimodal model's may be here.
    given = config.settings.get("chat_template") or of_processor.get("chat_template") or []
    named = {}
    for entry in given if isinstance(given, list) else [{"name": "default", "template": given}]:
        match entry:
            case {"name": str(name), "template": str(text)}:
                named[name] = text
            case _ if not isinstance(entry, dict) or entry.get("template") is not None:
                raise config.damaged("chat_template")
    for name, file in [("default", "chat_template.jinja"), ("tool_use", TOOL_TEMPLATE_FILE)]:
        if (config.folder / file).is_file():
            named[name] = read_text(config.folder / file)
    if not (named.get("default") and named.get("tool_use")):
        return named.get("default")
    # Jinja drops the line break that ends a template, and the one that follows a tag.
    with_tools, without = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"
