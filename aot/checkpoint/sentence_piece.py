"""Converts SentencePiece's `tokenizer.model` to a tokenizer of the tokenizers library."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE, Unigram

from runtime.system.errors import first_line
from runtime.system.files import BadFile, check_size

SENTENCE_PIECE_FILE = "tokenizer.model"
_MAX_BYTES = 100_000_000  # Gemma's, of 262,144 pieces, has 5 MB.


def merges_by_score(vocab: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """Return BPE merges for pieces with these ids. SentencePiece first joins the pair whose piece scores highest."""
    ranked = sorted(vocab, key=lambda piece: -scores[vocab[piece]])
    lengths = sorted(set(map(len, vocab)))  # To try every cut of a long piece would take hours.
    cuts = ((piece[:at], piece[at:]) for piece in ranked for at in takewhile(len(piece).__gt__, lengths) if at)
    return [(left, right) for left, right in cuts if left in vocab and right in vocab]


def read_sentence_piece(path: Path, settings: Mapping[str, Any], spellings: Mapping[int, str]) -> Tokenizer:
    """Return the file's tokenizer. `settings` are tokenizer_config.json's, and `spellings` rename reserved pieces."""
    from sentencepiece import SentencePieceProcessor
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    check_size(path, _MAX_BYTES, "which is too much for a tokenizer. Download it again.")
    data = path.read_bytes()
    try:
        processor = SentencePieceProcessor()
        processor.LoadFromSerializedProto(data)
        tokenizer = _converted(ModelProto.FromString(data), bool(settings.get("legacy", True)), spellings)
    except Exception as error:  # Neither library raises anything narrower.
        raise BadFile(
            f"{path.parent} has no tokenizer.json, and its {path.name} cannot be read as SentencePiece's"
            f" ({first_line(error)}). Download it again, or put the model's tokenizer.json beside it."
        ) from error
    bos = processor.bos_id()
    if bos >= 0 and settings.get("add_bos_token", True):
        tokenizer.post_processor = bos_processor(bos, tokenizer.id_to_token(bos))
    return tokenizer


def _converted(proto: Any, is_legacy: bool, spellings: Mapping[int, str]) -> Tokenizer:
    trainer = proto.trainer_spec
    kinds = proto.SentencePiece
    kept = {each.piece for index, each in enumerate(proto.pieces) if index not in spellings}
    renamed = {index: spelling for index, spelling in spellings.items() if spelling not in kept}
    pieces = [renamed.get(index, each.piece) for index, each in enumerate(proto.pieces)]
    scores = [each.score for each in proto.pieces]
    types = dict(zip(pieces, (each.type for each in proto.pieces), strict=True))
    unknown = next(piece for piece in pieces if types[piece] == kinds.UNKNOWN)
    vocab = {piece: index for index, piece in enumerate(pieces)}
    model: BPE | Unigram
    if trainer.model_type == trainer.BPE:
        merges = merges_by_score({piece: vocab[piece] for piece in pieces if types[piece] == kinds.NORMAL}, scores)
        model = BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
    elif trainer.model_type == trainer.UNIGRAM:
        model = Unigram(list(zip(pieces, scores, strict=True)), vocab[unknown], trainer.byte_fallback)
    else:
        raise ValueError("it is neither BPE nor unigram")
    tokenizer = Tokenizer(model)
    _set_spaces(tokenizer, proto.normalizer_spec, is_legacy)
    added = [piece for piece in pieces if types[piece] in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)]
    tokens = [AddedToken(piece, special=types[piece] != kinds.USER_DEFINED, normalized=False) for piece in added]
    tokenizer.add_tokens(tokens)
    return tokenizer


def _set_spaces(tokenizer: Tokenizer, spec: Any, is_legacy: bool) -> None:
    """Normalize as the file says. A legacy tokenizer puts a space after each special token too."""
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.add_dummy_prefix and is_legacy:
        steps.append(normalizers.Prepend("▁"))
    elif spec.add_dummy_prefix:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = piece_decoder(spec.add_dummy_prefix)


def bos_processor(bos: int, text: str | None) -> processors.PostProcessor:
    return processors.TemplateProcessing("bos $A", special_tokens=[{"id": "bos", "ids": [bos], "tokens": [text]}])


def piece_decoder(has_prefix_space: bool) -> decoders.Decoder:
    """Return the decoder for SentencePiece's pieces, which drops the space that encoding put before a text."""
    strip = decoders.Strip(" ", int(has_prefix_space), 0)
    return decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), strip])
