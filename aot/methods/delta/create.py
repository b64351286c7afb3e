"""Compresses a fine-tune to the signs of its difference from its base, and their scales."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from aot.calibration.passages import FEWEST_PASSAGES
from aot.checkpoint import origin
from aot.checkpoint.tokenizer import read_text_settings, read_tokenizer
from aot.methods.delta import calibration
from aot.methods.delta.calibration import Passages
from aot.methods.delta.distil import PASSAGES_PER_STEP, Teacher, distil
from aot.methods.delta.signs import compressed, pack_signs
from aot.methods.delta.tokenizing import has_tokenizer, write_text
from aot.methods.delta.writing import write_tensors
from aot.model.reference import ReferenceModel, Tensors
from aot.model.tensors import CheckpointTensors
from aot.progress import counter, say, stopwatch
from runtime.format.delta import Description
from runtime.format.delta_check import check_likeness, check_settings, check_vocab_size
from runtime.format.layout import EMBEDDING, HEAD, is_router
from runtime.format.manifest import TextSettings
from runtime.system.errors import IngotError

_MOST_HELD_OUT = 16  # Passages.
_MOST_TRAINED = 512


@dataclass(frozen=True)
class Report:
    """Each KL is the mean per token from the fine-tune, in f32, on passages that distilling did not see."""

    finetune_size: int
    tokens: int
    base_kl: float
    plain_kl: float
    distilled_kl: float | None


def create(
    base_model: str, finetuned: str, text_file: Path | None, steps: int, draft: Path
) -> tuple[Description, Report]:
    """Writes all but the description. Without a text file, the fine-tune writes its own calibration text."""
    base, tuned = origin.Opened(base_model), origin.Opened(finetuned)
    settings = tuned.spec.to_config()
    check_settings(finetuned, settings, base.outline)
    check_vocab_size(finetuned, tuned.spec.vocab_size, base.outline)
    text = write_text(tuned.folder, tuned.row, base.folder, draft)
    tokenizer, calibration_text = _tokenizing(base, text, draft)
    trained = min(steps * PASSAGES_PER_STEP, _MOST_TRAINED)
    count = trained + min(_MOST_HELD_OUT, max(trained // 4, FEWEST_PASSAGES))
    passages = calibration.from_file(text_file, tokenizer, count) if text_file else None
    if passages and (largest := int(passages.tokens.max())) >= tuned.spec.vocab_size:
        raise IngotError(f"The tokenizer gives token {largest}, which {finetuned} lacks. Does it belong to the model?")

    original, finetune = read_network(base), read_network(tuned)
    check_likeness(finetuned, origin.sample(finetune.tensors[EMBEDDING], base.spec.vocab_size), base.base)
    masks, scales = _compress(original, finetune)
    passages = passages or calibration.written(finetune, tokenizer, calibration_text, count)
    held_out, rest = _split(passages, max(1, len(passages.tokens) * (count - trained) // count))
    with stopwatch("Measuring"):
        judge = Teacher(finetune, held_out)
        base_kl, plain_kl = map(judge.mean_divergence, (original, compressed(finetune, original, masks, scales)))
        teacher, distilled_kl = Teacher(finetune, rest) if steps else None, None
    if teacher:
        distilled = distil(finetune, original, masks, scales, teacher, steps)
        if (distilled_kl := judge.mean_divergence(compressed(finetune, original, masks, distilled))) < plain_kl:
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
    write_tensors(kept, draft)
    description = Description(config=settings | {"tie_word_embeddings": is_tied}, text=text).tied_to(base.base)
    size = sum(each.nbytes for each in whole.values())
    return description, Report(size, held_out.tokens[:, held_out.start :].numel(), base_kl, plain_kl, distilled_kl)


def _tokenizing(base: origin.Opened, text: TextSettings | None, draft: Path) -> tuple[Tokenizer | None, TextSettings]:
    """The fine-tune's, or else the base's."""
    if text and has_tokenizer(draft):
        return read_tokenizer(draft), text
    tokenizer = read_tokenizer(base.folder) if has_tokenizer(base.folder) else None
    usual = read_text_settings(base.folder, tokenizer, base.row)
    return tokenizer, replace(usual, chat_template=text.chat_template) if text and text.chat_template else usual


def read_network(model: origin.Opened) -> ReferenceModel:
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


def _split(passages: Passages, count: int) -> tuple[Passages, Passages]:
    shuffled = passages.tokens[torch.randperm(len(passages.tokens), generator=torch.Generator().manual_seed(0))]
    return passages._replace(tokens=shuffled[:count]), passages._replace(tokens=shuffled[count:])
