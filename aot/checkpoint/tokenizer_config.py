"""Applies the files beside a tokenizer to it, as transformers' `AutoTokenizer` does when it loads a folder."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from aot.architectures.registry import family_of
from aot.checkpoint.sentence_piece import SENTENCE_PIECE_FILE, piece_decoder
from runtime.format.manifest import TOKENIZER_FILE
from runtime.system.files import BadFile, read_json

SETTINGS_FILE, ADDED_FILE = "tokenizer_config.json", "added_tokens.json"
_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_FLAGS = ("lstrip", "rstrip", "normalized", "single_word", "special")


class TokenizerConfig:
    """A folder's tokenizer_config.json, with the two older files that it replaced."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = read_json(folder / SETTINGS_FILE, optional=True)
        self.is_converted = (folder / SENTENCE_PIECE_FILE).is_file() and not (folder / TOKENIZER_FILE).is_file()
        self._is_llama_class = self.settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
        self._is_legacy = self.settings.get("added_tokens_decoder") is None
        older = read_json(folder / "special_tokens_map.json", optional=True)
        sources = (self.settings, older) if self._is_legacy else (older, self.settings)
        self._fields = {name: value for source in sources for name, value in source.items() if value}

    def named_tokens(self, tokenizer: Tokenizer | None) -> dict[str, AddedToken]:
        """Return the special tokens that have a name, such as `bos_token`."""
        named = {name: self._token(self._fields[name], name, special=True) for name in _NAMES if name in self._fields}
        if tokenizer and (self.is_converted or self._is_llama_class):
            for name, spelling in _LLAMA_TOKENS.items():
                if name not in named and name not in self.settings and tokenizer.token_to_id(spelling) is not None:
                    named[name] = AddedToken(spelling, special=True)
        return named

    def listed_tokens(self) -> dict[int, AddedToken]:
        """Return the added tokens by their ids, in that order."""
        try:
            if self._is_legacy:
                special = {each.content for each in self._special_tokens(None)}
                listed = {
                    int(token): self._token(content, ADDED_FILE, special=content in special)
                    for content, token in read_json(self.folder / ADDED_FILE, optional=True).items()
                }
            else:
                entries = self.settings["added_tokens_decoder"].items()
                listed = {int(token): self._token(each, "added_tokens_decoder") for token, each in entries}
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise self.damaged("list of added tokens") from error
        return dict(sorted(listed.items()))

    def add_tokens(self, tokenizer: Tokenizer, match_raw_text: bool = False) -> None:
        """Give the tokenizer the listed and special tokens that it lacks. `added_tokens_decoder` also sets flags."""
        present = {each.content: each for each in tokenizer.get_added_tokens_decoder().values()}
        named = {each.content for each in self.named_tokens(tokenizer).values()}
        wanted = {each.content: each for each in self.listed_tokens().values()}
        if self._is_legacy:
            wanted = {content: each for content, each in wanted.items() if content not in present}
        for each in self._special_tokens(tokenizer):
            if each.content not in present:
                wanted.setdefault(each.content, each)
        changed = []
        for content, each in wanted.items():
            flags = _flags(each)
            flags["special"] |= content in named
            flags["normalized"] &= not match_raw_text
            if content not in present or flags != _flags(present[content]):
                changed.append(AddedToken(content, **flags))
        tokenizer.add_tokens(changed)

    def apply_class(self, tokenizer: Tokenizer) -> None:
        """Treat spaces as `LlamaTokenizer` does, if transformers would load the folder with that class.

        It has no normalizer, under which `</s>` would be a token only after a space if it is marked `normalized`.
        """
        if not (self._is_llama_class and family_of(self.folder).follows_tokenizer_class):
            return
        if isinstance(tokenizer.decoder, decoders.ByteLevel) or not isinstance(tokenizer.model, models.BPE):
            return
        if tokenizer.token_to_id("▁") is None:  # Many byte-level tokenizers name the class too.
            return
        has_prefix = self.settings.get("add_prefix_space") is not False
        scheme = "never" if not has_prefix else "always" if self.settings.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        tokenizer.decoder = piece_decoder(has_prefix)

    def damaged(self, what: str) -> BadFile:
        return BadFile(f"The tokenizer's settings in {self.folder} have a damaged {what}. Download them again.")

    def _special_tokens(self, tokenizer: Tokenizer | None) -> list[AddedToken]:
        extra = self._fields.get("extra_special_tokens") or self._fields.get("additional_special_tokens") or []
        if not isinstance(extra, list | dict):
            raise self.damaged("list of special tokens")
        values = extra.values() if isinstance(extra, dict) else extra
        unnamed = [self._token(each, "list of special tokens", special=True) for each in values if each]
        return [*self.named_tokens(tokenizer).values(), *unnamed]

    def _token(self, value: Any, what: str, **forced: bool) -> AddedToken:
        """Parse a token, which is written as its text, or as an object with that and its flags."""
        fields = value if isinstance(value, dict) else {"content": value}
        flags = {name: fields[name] for name in _FLAGS if name in fields} | forced
        try:
            return AddedToken(fields["content"].encode().decode(), **flags)  # A lone surrogate is no text.
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise self.damaged(what) from error


def _flags(token: AddedToken) -> dict[str, bool]:
    return {name: getattr(token, name) for name in _FLAGS}
