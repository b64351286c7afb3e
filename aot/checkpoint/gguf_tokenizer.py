"""Puts a tokenizer together from a GGUF file's vocabulary.

transformers has converters too, but they do not follow the file's rule for cutting text into words.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from aot.checkpoint.sentence_piece import merges_by_score, piece_decoder
from runtime.format.manifest import TOKENIZER_FILE
from runtime.system.errors import IngotError, first_line
from runtime.system.files import BadFile

if TYPE_CHECKING:
    from aot.checkpoint.gguf_file import GgufFile

_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS, _MARKS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA_3, _QWEN = ("llama-bpe", "llama3", "llama-v3"), ("qwen2", "deepseek-r1-qwen")
_WORDS_OF_LLAMA_3 = (*_LLAMA_3, "smaug-bpe", "dbrx")  # SmolLM3's files, and Phi-4's.
_SINGLE_DIGITS = ("smollm", "refact", "starcoder")  # Granite's files say refact.
_PATTERNS = {  # By the rule's name. Those without are GPT-2's.
    **dict.fromkeys(_WORDS_OF_LLAMA_3, rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}"),
    **dict.fromkeys(_QWEN, rf"{_WORDS}|\p{{N}}|{_MARKS}[\r\n]*|{_SPACES}"),
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}",
    **dict.fromkeys(("gpt-2", *_SINGLE_DIGITS)),
}
_SAMPLING = dict(temp="temperature", top_k="top_k", top_p="top_p", min_p="min_p", penalty_repeat="repetition_penalty")
# A file names one token that ends a text, and llama.cpp knows a chat's others by their spelling.
_ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>")
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def write_tokenizer(file: GgufFile, folder: Path) -> None:
    """With its template and stop tokens, if the file has one."""
    if (model := file.get("tokenizer.ggml.model", str, "none")) in ("none", "no_vocab"):
        (folder / "generation_config.json").write_text(json.dumps(_sampling(file)))
        return
    if model not in ("llama", "gpt2"):
        raise BadFile(f"{file.path} has a tokenizer of type {model!r}. Use the model's Hugging Face checkpoint.")
    if not (tokens := file.get("tokenizer.ggml.tokens", list, of=str)):
        raise BadFile(f"The tokenizer in {file.path} has no tokens. Download it again.")
    ids = {each: file.get(f"tokenizer.ggml.{each}_token_id", int, -1) for each in (*_NAMED.values(), "eot", "eom")}
    named = {name: tokens[ids[key]] for name, key in _NAMED.items() if 0 <= ids[key] < len(tokens)}
    try:
        tokenizer = _sentence_piece(file, tokens, named.get("unk_token")) if model == "llama" else _bytes(file, tokens)
    except IngotError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise BadFile(f"The tokenizer in {file.path} is damaged ({first_line(error)}). Download it again.") from error
    types = dict(zip(tokens, file.get("tokenizer.ggml.token_type", list, [], of=int), strict=False))
    added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    special = {token: kind != TokenType.USER_DEFINED for token, kind in types.items() if token and kind in added}
    added_tokens = []
    strips = model == "llama" and file.family.gguf_strips_after_special
    for token, is_special in special.items():
        rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
        added_tokens.append(AddedToken(token, special=is_special, normalized=False, rstrip=rstrip))
    tokenizer.add_tokens(added_tokens)
    usually_opens = model == "llama" or file.get("tokenizer.ggml.pre") in (*_LLAMA_3, "tekken")
    if "bos_token" in named and file.get("tokenizer.ggml.add_bos_token", bool, usually_opens):
        opening = {"id": "bos", "ids": [ids["bos"]], "tokens": [named["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[opening])
    tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)

    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = [{"name": name, "template": file.get(key, str)} for name, key in keys.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"chat_template": templates}))
    stops = [ids[each] for each in ("eos", "eot", "eom") if 0 <= ids[each] < len(tokens)]
    stops += [tokens.index(each) for each in _ENDINGS if special.get(each)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops, **_sampling(file)}))


def _sampling(file: GgufFile) -> dict[str, float]:
    """Return the settings that llama.cpp's converter kept. They are f32, so 0.6 comes back as 0.6000000238."""
    stated = {name: file.get(f"general.sampling.{key}", int | float) for key, name in _SAMPLING.items()}
    return {name: round(value, 6) for name, value in stated.items() if value is not None}


def _sentence_piece(file: GgufFile, tokens: list[str], unknown: str | None) -> Tokenizer:
    numbers, scores = {each: at for at, each in enumerate(tokens)}, file.get("tokenizer.ggml.scores", list, of=float)
    merges = merges_by_score(numbers, scores)
    tokenizer = Tokenizer(BPE(numbers, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spaces = int(file.get("tokenizer.ggml.add_space_prefix", bool, True))
    tokenizer.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * spaces, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = piece_decoder(bool(spaces))
    return tokenizer


def _bytes(file: GgufFile, tokens: list[str]) -> Tokenizer:
    if (rule := file.get("tokenizer.ggml.pre", str)) not in _PATTERNS:
        raise BadFile(
            f"{file.path} cuts text into words by the rule {rule!r}, which is not one of {', '.join(_PATTERNS)}."
            " Use a newer GGUF file of the model, or its Hugging Face checkpoint."
        )
    merges = [tuple(each.split(" ", 1)) for each in file.get("tokenizer.ggml.merges", list, of=str)]
    numbers, pattern = {each: at for at, each in enumerate(tokens)}, _PATTERNS[rule]
    tokenizer = Tokenizer(BPE(numbers, merges, ignore_merges=rule in (*_LLAMA_3, "smaug-bpe", "tekken")))
    steps = [pre_tokenizers.Digits(individual_digits=True)] * (rule in _SINGLE_DIGITS)
    cut = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*steps, *cut, in_bytes]), decoders.ByteLevel()
    if rule in _QWEN:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer
