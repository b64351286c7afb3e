"""The passages that a delta is distilled and judged on: cut from a file, or written by the fine-tune itself."""

from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from aot.calibration.passages import cut
from aot.model.reference import ReferenceModel
from aot.progress import counter
from runtime.format.manifest import TextSettings
from runtime.text.template import ChatTemplate
from runtime.text.tokenizing import encode

PASSAGE = 128  # Tokens.
_CACHE_BYTES = 2**31  # For the keys and values of the passages that are written at once.


class Passages(NamedTuple):
    tokens: Tensor  # [passages, tokens]
    start: int  # Logits before this place are of an opening that all share, and do not count.


def from_file(path: Path, tokenizer: Tokenizer | None, most: int) -> Passages:
    return Passages(cut(path, tokenizer, most, PASSAGE), 0)


@torch.no_grad()
def written(model: ReferenceModel, tokenizer: Tokenizer | None, text: TextSettings, count: int) -> Passages:
    """A chat model is given its template up to the user's first word, and then writes both sides of a chat."""
    spec, opening, random = model.spec, _opening(tokenizer, text), torch.Generator().manual_seed(0)
    each_row = 4 * spec.kv_numbers_per_token * (len(opening) + PASSAGE)
    batches, done = torch.tensor([opening] * count).split(max(1, _CACHE_BYTES // each_row)), []
    with counter("Writing calibration text", len(batches) * PASSAGE) as progress:
        for batch in batches:
            rows, decoder = [batch], ReferenceModel(spec, model.tensors, past={})
            for _ in range(PASSAGE):
                chances = model.logits(decoder.hidden_states(rows[-1])[:, -1]).softmax(-1).cumsum(-1)
                drawn = torch.searchsorted(chances, torch.rand(len(batch), 1, generator=random))
                rows.append(drawn.clamp(max=spec.vocab_size - 1))
                progress.update()
            done.append(torch.cat(rows, 1))
    return Passages(torch.cat(done), len(opening) - 1)


def _opening(tokenizer: Tokenizer | None, text: TextSettings) -> list[int]:
    if not tokenizer:
        return [0]
    chat = ChatTemplate(text).before_question() if text.chat_template else ""
    return encode(tokenizer, chat.rstrip(" "), add_special=not chat) or text.stop_tokens[:1] or [0]
