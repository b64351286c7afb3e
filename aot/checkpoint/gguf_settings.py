"""Restates a GGUF file's config, tokenizer and sampling settings as the small files of a Hugging Face checkpoint.

transformers has converters too, but they do not follow the file's pre-tokenizer.
"""

import atexit
import json
import shutil
import tempfile
from pathlib import Path

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from aot.checkpoint.gguf_file import GgufFile
from aot.checkpoint.sentence_piece import bos_processor, merges_by_score, piece_decoder
from runtime.format.manifest import TOKENIZER_FILE
from runtime.system.errors import IngotError, first_line
from runtime.system.files import BadFile

_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS, _PUNCT = rf"{_SUFFIX}|{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA_3, _QWEN = ("llama-bpe", "llama3", "llama-v3"), ("qwen2", "deepseek-r1-qwen")
_WORDS_OF_LLAMA_3 = (*_LLAMA_3, "smaug-bpe", "dbrx")  # SmolLM3's files, and Phi-4's.
_SINGLE_DIGITS = ("smollm", "refact", "starcoder")  # Granite's files say refact.
_PATTERNS = {  # By the pre-tokenizer's name. None stands for GPT-2's.
    **dict.fromkeys(_WORDS_OF_LLAMA_3, rf"{_WORDS}|\p{{N}}{{1,3}}|{_PUNCT}[\r\n]*|{_SPACES}"),
    **dict.fromkeys(_QWEN, rf"{_WORDS}|\p{{N}}|{_PUNCT}[\r\n]*|{_SPACES}"),
    "qwen35": rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_PUNCT}[\r\n/]*|{_SPACES}",
    "gpt-4o": (  # gpt-oss's and Phi-4-mini's.
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}?|\p{{N}}{{1,3}}"
        rf"|{_PUNCT}[\r\n/]*|{_SPACES}"
    ),
    **dict.fromkeys(("gpt-2", *_SINGLE_DIGITS)),
}
_SAMPLING = dict(temp="temperature", top_k="top_k", top_p="top_p", min_p="min_p", penalty_repeat="repetition_penalty")
# A file names one token that ends a text, and llama.cpp knows a chat's others by their spelling.
_END_TOKENS: tuple[str, ...] = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>")
_END_TOKENS += ("<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>")
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def write_settings(file: GgufFile) -> Path:
    """Write the files to a temporary folder, which lasts as long as this process."""
    folder = Path(tempfile.mkdtemp(prefix="ingot-gguf-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / "config.json").write_text(json.dumps(file.config))
    model = file.get("tokenizer.ggml.model", str, "none")
    stops = [] if model in ("none", "no_vocab") else _write_tokenizer(file, model, folder)
    stated = {name: file.get(f"general.sampling.{key}", int | float) for key, name in _SAMPLING.items()}
    sampling = {name: round(value, 6) for name, value in stated.items() if value is not None}  # f32 has 0.6000000238.
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops, **sampling}))
    return folder


def _write_tokenizer(file: GgufFile, model: str, folder: Path) -> list[int]:
    """Write the tokenizer and its chat templates, and return the stop tokens."""
    if model not in ("llama", "gemma4", "gpt2"):
        raise BadFile(f"{file.path} has a tokenizer of type {model!r}. Use the model's Hugging Face checkpoint.")
    tokens = file.get("tokenizer.ggml.tokens", list, of=str)
    if not tokens:
        raise BadFile(f"The tokenizer in {file.path} has no tokens. Download it again.")
    ids = {each: file.get(f"tokenizer.ggml.{each}_token_id", int, -1) for each in (*_NAMED.values(), "eot", "eom")}
    named = {name: tokens[ids[key]] for name, key in _NAMED.items() if 0 <= ids[key] < len(tokens)}
    vocab = {token: index for index, token in enumerate(tokens)}
    try:
        tokenizer = (
            _byte_level_bpe(file, vocab) if model == "gpt2" else _spm(file, vocab, named.get("unk_token"), model)
        )
    except IngotError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise BadFile(f"The tokenizer in {file.path} is damaged ({first_line(error)}). Download it again.") from error
    types = dict(zip(tokens, file.get("tokenizer.ggml.token_type", list, [], of=int), strict=False))
    added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    special = {token: kind != TokenType.USER_DEFINED for token, kind in types.items() if token and kind in added}
    added_tokens = []
    rstrips = model == "llama" and file.family.gguf_strips_after_special
    for token, is_special in special.items():
        rstrip = rstrips and token not in ("<unk>", "<s>", "<|endoftext|>")
        added_tokens.append(AddedToken(token, special=is_special, normalized=False, rstrip=rstrip))
    tokenizer.add_tokens(added_tokens)
    usually_adds_bos = model != "gpt2" or file.get("tokenizer.ggml.pre") in (*_LLAMA_3, "tekken")
    if "bos_token" in named and file.get("tokenizer.ggml.add_bos_token", bool, usually_adds_bos):
        tokenizer.post_processor = bos_processor(ids["bos"], named["bos_token"])
    tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)

    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = [{"name": name, "template": file.get(key, str)} for name, key in keys.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"chat_template": templates}))
    stops = [ids[each] for each in ("eos", "eot", "eom") if 0 <= ids[each] < len(tokens)]
    goes_on = "<|end|>" if "<|return|>" in special else None  # In gpt-oss that ends only the thinking.
    return stops + [tokens.index(each) for each in _END_TOKENS if each in special and each != goes_on]


def _spm(file: GgufFile, vocab: dict[str, int], unknown: str | None, model: str) -> Tokenizer:
    """Return a tokenizer in the manner of SentencePiece. Gemma 4's lists its merges, and the others have scores."""
    is_scored = model == "llama"
    merges = merges_by_score(vocab, file.get("tokenizer.ggml.scores", list, of=float)) if is_scored else _merges(file)
    tokenizer = Tokenizer(BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    has_prefix = file.get("tokenizer.ggml.add_space_prefix", bool, is_scored)
    prefix = [normalizers.Prepend("▁")] if has_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = piece_decoder(has_prefix)
    return tokenizer


def _merges(file: GgufFile) -> list[tuple[str, str]]:
    return [each.partition(" ")[::2] for each in file.get("tokenizer.ggml.merges", list, of=str)]


def _byte_level_bpe(file: GgufFile, vocab: dict[str, int]) -> Tokenizer:
    rule = file.get("tokenizer.ggml.pre", str)
    if rule not in _PATTERNS:
        raise BadFile(
            f"{file.path} cuts text into words by the rule {rule!r}, which is not one of {', '.join(_PATTERNS)}."
            " Use a newer GGUF file of the model, or its Hugging Face checkpoint."
        )
    tokenizer = Tokenizer(BPE(vocab, _merges(file), ignore_merges=rule in (*_LLAMA_3, "smaug-bpe", "tekken", "gpt-4o")))
    pattern = _PATTERNS[rule]
    digits = [pre_tokenizers.Digits(individual_digits=True)] if rule in _SINGLE_DIGITS else []
    words = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*digits, *words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if rule in (*_QWEN, "qwen35"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer
