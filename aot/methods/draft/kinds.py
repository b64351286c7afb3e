"""Opens what --draft names, tells its kind, and checks that it fits the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any

import torch
from tokenizers import Tokenizer

from aot.architectures.registry import parse_spec, read_spec
from aot.catalog import AUTO_DRAFT, MTP, short_name
from aot.checkpoint.names import further_token_name
from aot.checkpoint.reader import Checkpoint
from aot.checkpoint.source import CheckpointSource
from aot.checkpoint.tokenizer import has_vocabulary, read_tokenizer
from aot.methods.draft.head import METADATA_FILE, read_vocabulary
from aot.methods.schemas import Eagle3Fields
from runtime.format.spec import ModelSpec
from runtime.system.errors import IngotError
from runtime.system.files import BadFile, read_json
from runtime.system.validation import validate

# A head is dense and Llama-like whatever model its config.json was copied from.
_AS_LLAMA = {"model_type": "llama", "architectures": None, "num_local_experts": None, "layer_types": None}
_WINDOW = 1024  # Tokens that a draft looks back over, at most, unless it is EAGLE's. A longer prompt costs it no more.
_COMMON_TOKENS = 32768  # A tokenizer numbers its tokens as it learnt them, so the first are the commonest.
_LEAST_SHARED = 0.95  # Of the model's tokens, which a small model must number alike.
_MAKE_ONE = "Use a head that was made for this model, or make one with `ingot draft train`."


class BadDraft(BadFile):
    """The draft cannot be had, though the model perhaps can."""


@contextmanager
def blaming_the_draft() -> Iterator[None]:
    try:
        yield
    except IngotError as error:
        raise BadDraft(str(error)) from error


class Kind(StrEnum):
    EAGLE = auto()
    EAGLE3 = auto()
    MTP = auto()  # The multi-token head inside a model's own checkpoint.
    MODEL = auto()


@dataclass(frozen=True)
class Layout:
    """What shapes a draft's module, beside its spec."""

    kind: Kind
    has_bias: bool = False  # In EAGLE's `fc`.
    taps: tuple[int, ...] = ()  # The model's layers whose inputs EAGLE-3 reads,
    tapped_width: int = 0  # and their width together.
    norm_before_fc: bool = False
    norm_before_residual: bool = False


@dataclass(frozen=True)
class Draft:
    source: CheckpointSource
    spec: ModelSpec
    layout: Layout
    window: int
    vocabulary: list[int]  # The model's id for each of its logits.

    @property
    def name(self) -> str:
        return MTP if self.layout.kind == Kind.MTP else short_name(self.source.name)

    def checkpoint(self) -> Checkpoint:
        """Open its weights, downloading them first if need be."""
        if self.layout.kind == Kind.MODEL:
            return self.source.checkpoint()
        if self.layout.kind == Kind.MTP:
            return self.source.checkpoint(further_token_name)
        return _head_checkpoint(self.source)


@blaming_the_draft()
def open_draft(name: str, model: CheckpointSource, spec: ModelSpec, has_weights: bool = True) -> Draft:
    """Open a draft by its absolute path or its Hugging Face id, or the model's own multi-token head."""
    if name in (MTP, AUTO_DRAFT):
        draft = _mtp(model, spec, name)
        if has_weights and not any(each.endswith((".fc.weight", ".eh_proj.weight")) for each in draft.checkpoint()):
            raise BadFile(f"{model.name} was saved without its multi-token head. Leave --draft out, or give another.")
        return draft
    source = CheckpointSource.open(name, METADATA_FILE)
    if not (source.folder / "config.json").is_file():
        raise BadFile(f"{name} has no config.json. Give --draft a model's folder, or a head's once it is trained.")
    fields = read_json(source.folder / "config.json")
    if fields.get("speculators_model_type", "eagle3") != "eagle3":
        raise BadFile(f"{name} is a draft of the kind {fields['speculators_model_type']!r:.40}. Use one for EAGLE-3.")
    if "draft_vocab_size" in fields or "eagle3" in str(fields.get("architectures")).lower():
        return _eagle3(source, fields, spec, has_weights)
    if _is_model(source, fields, spec, has_weights):
        return _small_model(source, model, spec)
    return _eagle(source, fields, spec)


def _head_checkpoint(source: CheckpointSource) -> Checkpoint:
    def rename(stored: str) -> str:
        return stored.removeprefix("model.").replace("midlayer.", "layers.0.")

    return Checkpoint(source.weight_files(), rename=rename)


def _is_model(source: CheckpointSource, fields: dict[str, Any], target: ModelSpec, has_weights: bool) -> bool:
    """An EAGLE head's config.json reads like a model's, so only its tensors tell for sure."""
    if source.gguf or source.quantized_as or "text_config" in fields:
        return True
    if source.revision and fields.get("hidden_size") != target.hidden_size and has_vocabulary(source.folder):
        return True  # It is no head for this model, and its vocabulary can be checked before the long download.
    return "fc.weight" not in _head_checkpoint(source) if has_weights else has_vocabulary(source.folder)


def _small_model(source: CheckpointSource, model: CheckpointSource, target: ModelSpec) -> Draft:
    spec = read_spec(source.folder, source.name)
    if spec.delta_nets:
        raise BadFile(f"{source.name} has recurrent layers, which a draft cannot have. For Qwen 3.5, give --draft mtp.")
    tokenizers = _tokenizer(source), _tokenizer(model)
    own, needed = (each.get_vocab() if each else {} for each in tokenizers)
    shared = len(own.items() & needed.items()) / len(needed) if own and needed else spec.vocab_size == target.vocab_size
    if shared < _LEAST_SHARED:
        advice = "Give --draft a smaller model of the same family."
        raise BadFile(f"{source.name} does not have the vocabulary of {model.name}. {advice}")
    vocabulary = _common_tokens(tokenizers[1], min(spec.vocab_size, target.vocab_size))
    layers = tuple(
        replace(layer, attention=replace(spec.attentions[at], sliding_window=None))
        for at, layer in enumerate(spec.layers)
    )
    window = min(_WINDOW, spec.max_position_embeddings, spec.sliding_window or _WINDOW)  # For all its layers alike.
    return Draft(source, replace(spec, layers=layers), Layout(Kind.MODEL), window, vocabulary)


def _tokenizer(source: CheckpointSource) -> Tokenizer | None:
    return read_tokenizer(source.folder) if has_vocabulary(source.folder) else None


def _common_tokens(tokenizer: Tokenizer | None, limit: int) -> list[int]:
    """Return the tokens of a pruned LM head. Added ones, which end turns and thoughts, often come last."""
    added = tokenizer.get_added_tokens_decoder() if tokenizer else ()
    return sorted(each for each in {*range(_COMMON_TOKENS), *added} if each < limit)


def _mtp(model: CheckpointSource, target: ModelSpec, asked_as: str) -> Draft:
    if not target.delta_nets:
        named = (
            "model_map.yaml names no draft head for" if asked_as == AUTO_DRAFT else "There is no multi-token head in"
        )
        raise BadFile(
            f"{named} {short_name(model.name)}. Give --draft a smaller model of its family, or a head, which"
            " `ingot draft train` makes. --speculate ngram needs neither."
        )
    spec = replace(target, layers=(target.layers[max(target.attentions)],))
    return Draft(model, spec, Layout(Kind.MTP), _WINDOW, _common_tokens(_tokenizer(model), target.vocab_size))


def _head_spec(name: str, fields: dict[str, Any], target: ModelSpec, hidden_size: int | None = None) -> ModelSpec:
    """`hidden_size` is that of the model that the head was made for, if it need not be its own."""
    spec = parse_spec(fields | _AS_LLAMA, name)
    for size, own in (("hidden_size", hidden_size or spec.hidden_size), ("vocab_size", spec.vocab_size)):
        if own != (needed := getattr(target, size)):
            raise BadFile(f"The draft head {name} has {size} {own}, but the model has {needed}. {_MAKE_ONE}")
    if fields.get("qkv_bias"):
        biased = (replace(each, attention=replace(spec.first_attention, qkv_bias=True)) for each in spec.layers)
        spec = replace(spec, layers=tuple(biased))
    return spec


def _eagle(source: CheckpointSource, fields: dict[str, Any], target: ModelSpec) -> Draft:
    spec = _head_spec(source.name, fields, target)
    spec = replace(spec, layers=(replace(spec.layers[0], has_input_norm=False), *spec.layers[1:]))
    vocabulary = read_vocabulary(source.folder / METADATA_FILE, spec.vocab_size) or list(range(spec.vocab_size))
    layout = Layout(Kind.EAGLE, has_bias=bool(fields.get("bias", True)))
    return Draft(source, spec, layout, spec.max_position_embeddings, vocabulary)


def _eagle3(source: CheckpointSource, fields: dict[str, Any], target: ModelSpec, has_weights: bool) -> Draft:
    """Read the original's format, which SpecForge writes too, or that of vLLM's speculators, whose layer is nested."""
    name, count = source.name, len(target.layers)
    own = validate(Eagle3Fields, fields, f"config.json of {name}")
    spec = _head_spec(name, own.transformer_layer_config or fields, target, own.target_hidden_size)
    outputs = own.eagle_config and own.eagle_config.eagle_aux_hidden_state_layer_ids  # SGLang numbers outputs.
    taps = own.eagle_aux_hidden_state_layer_ids or [each + 1 for each in outputs or ()] or [2, count // 2, count - 3]
    if len({each for each in taps if 0 <= each < count}) < len(taps):
        raise BadFile(f"The draft head {name} reads layers {taps!r:.80}, but the model has {count}. {_MAKE_ONE}")
    size = own.draft_vocab_size or spec.vocab_size
    if size > target.vocab_size:
        raise BadFile(f"The draft head {name} drafts {size} tokens, but the model has {target.vocab_size}. {_MAKE_ONE}")
    vocabulary = torch.arange(size)
    if has_weights and ("d2t" in (checkpoint := _head_checkpoint(source)) or size < target.vocab_size):
        offsets = checkpoint.read_raw("d2t")
        vocabulary = vocabulary + offsets.long() if offsets.shape == (size,) else torch.tensor([-1])
        if not 0 <= vocabulary.min() <= vocabulary.max() < target.vocab_size or len(vocabulary.unique()) < size:
            raise BadFile(f"d2t of {name} does not give {size} of the model's tokens. {_MAKE_ONE}")
    is_normed = bool(own.transformer_layer_config) if own.norm_before_residual is None else own.norm_before_residual
    width = len(taps) * target.hidden_size
    layout = Layout(Kind.EAGLE3, False, tuple(sorted(taps)), width, own.norm_before_fc, is_normed)
    return Draft(source, spec, layout, min(spec.max_position_embeddings, 2 * _WINDOW), vocabulary.tolist())
