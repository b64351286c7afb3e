"""Compresses a fine-tune to the signs of its difference from its base, and their scales."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from aot.calibration.passages import MIN_PASSAGES, cut, sample_from_reference
from aot.checkpoint.source_model import SourceModel, embedding_sample
from aot.checkpoint.tokenizer import read_text_settings, read_tokenizer
from aot.methods.delta.distillation import PASSAGES_PER_STEP, Teacher, compressed, distil, pack_signs
from aot.methods.delta.writing import has_tokenizer, write_tensors, write_text
from aot.model.reference import ReferenceModel, Tensors
from aot.model.tensors import CheckpointTensors
from aot.progress import counter, say, stopwatch
from runtime.format.delta import DeltaMetadata
from runtime.format.delta_check import check_likeness, check_settings, check_vocab_size
from runtime.format.layout import EMBEDDING, HEAD, is_router
from runtime.format.manifest import TextSettings
from runtime.system.errors import IngotError

_PASSAGE_TOKENS = 128
_MAX_HELD_OUT, _MAX_TRAINED = 16, 512  # Passages.


@dataclass(frozen=True)
class DeltaReport:
    """A delta's quality. Each KL is the mean per token from the fine-tune, in f32, on held-out passages."""

    finetune_size: int
    tokens: int
    base_kl: float
    plain_kl: float
    distilled_kl: float | None


def create(
    base_model: str, finetuned: str, text_file: Path | None, steps: int, folder: Path
) -> tuple[DeltaMetadata, DeltaReport]:
    """Write all of a delta but its description. Without a text file, the fine-tune writes its own calibration text."""
    base, tuned = SourceModel(base_model), SourceModel(finetuned)
    settings = tuned.spec.to_config()
    check_settings(finetuned, settings, base.config_only_base)
    check_vocab_size(finetuned, tuned.spec.vocab_size, base.config_only_base)
    text = write_text(tuned.folder, tuned.row, base.folder, folder)
    tokenizer, calibration_text = _tokenizer(base, text, folder)
    trained = min(steps * PASSAGES_PER_STEP, _MAX_TRAINED)
    count = trained + min(_MAX_HELD_OUT, max(trained // 4, MIN_PASSAGES))
    passages = (cut(text_file, tokenizer, count, _PASSAGE_TOKENS), 0) if text_file else None
    if passages and (largest := int(passages[0].max())) >= tuned.spec.vocab_size:
        raise IngotError(f"The tokenizer gives token {largest}, which {finetuned} lacks. Does it belong to the model?")

    original, finetune = read_reference_model(base), read_reference_model(tuned)
    check_likeness(finetuned, embedding_sample(finetune.tensors[EMBEDDING], base.spec.vocab_size), base.base)
    masks, scales = _compress(original, finetune)
    tokens, start = passages or sample_from_reference(finetune, tokenizer, calibration_text, count, _PASSAGE_TOKENS)
    tokens = tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))]
    held_out, rest = tokens.tensor_split([max(1, len(tokens) * (count - trained) // count)])
    with stopwatch("Measuring"):
        evaluator = Teacher(finetune, held_out, start)
        base_kl, plain_kl = map(evaluator.mean_divergence, (original, compressed(finetune, original, masks, scales)))
        teacher = Teacher(finetune, rest, start) if steps else None
    distilled_kl = None
    if teacher:
        distilled = distil(finetune, original, masks, scales, teacher, steps)
        distilled_kl = evaluator.mean_divergence(compressed(finetune, original, masks, distilled))
        if distilled_kl < plain_kl:
            scales = distilled
        else:
            say("warning: distilling did not lower the KL, so the plain scales are kept. Try more --steps or text.")

    is_tied = finetune.tensors[HEAD] is finetune.tensors[EMBEDDING]
    whole = {name: each for name, each in finetune.tensors.items() if not (name == HEAD and is_tied)}
    kept = {name: each for name, each in whole.items() if name.removesuffix(".weight") not in masks}
    kept |= {f"{name}.{kind}": each[name] for name in masks for kind, each in [("mask", masks), ("coeff", scales)]}
    for name in filter(is_router, tuned.spec.projection_shapes):  # One bit would misroute, so a pair holds it exactly.
        difference = kept.pop(f"{name}.weight").float() - original.tensors[f"{name}.weight"].float()
        kept |= {f"{name}.A": difference.T, f"{name}.B": torch.eye(len(difference))}
    write_tensors(kept, folder)
    description = DeltaMetadata(config=settings | {"tie_word_embeddings": is_tied}, text=text).tied_to(base.base)
    size = sum(each.nbytes for each in whole.values())
    return description, DeltaReport(size, held_out[:, start:].numel(), base_kl, plain_kl, distilled_kl)


def _tokenizer(base: SourceModel, text: TextSettings | None, folder: Path) -> tuple[Tokenizer | None, TextSettings]:
    """Return the fine-tune's tokenizer and text settings, or else the base's."""
    if text and has_tokenizer(folder):
        return read_tokenizer(folder), text
    tokenizer = read_tokenizer(base.folder) if has_tokenizer(base.folder) else None
    settings = read_text_settings(base.folder, tokenizer, base.row)
    return tokenizer, replace(settings, chat_template=text.chat_template) if text and text.chat_template else settings


def read_reference_model(model: SourceModel) -> ReferenceModel:
    spec, checkpoint = model.spec, model.checkpoint
    tensors = dict(CheckpointTensors(spec, checkpoint))
    checkpoint.check_all_read()
    if torch.equal(tensors[HEAD], tensors[EMBEDDING]):
        tensors[HEAD] = tensors[EMBEDDING]
    if broken := next((name for name, each in tensors.items() if not each.isfinite().all()), None):
        raise IngotError(f"{broken} of {model.row.model} is not finite. Download the checkpoint again.")
    return ReferenceModel(spec, tensors)


def _compress(base: ReferenceModel, finetune: ReferenceModel) -> tuple[Tensors, Tensors]:
    names = [name for name in base.spec.projection_shapes if not is_router(name)]
    masks, scales = {}, dict[str, Tensor]()
    with counter("Taking signs", len(names)) as progress:
        for name in names:
            difference = finetune.tensors[f"{name}.weight"].float() - base.tensors[f"{name}.weight"].float()
            masks[name], scales[name] = pack_signs(difference), difference.abs().mean()
            progress.update()
    return masks, scales
