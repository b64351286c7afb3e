"""Measure how far builds, and any GGUF files, are from the float model, as `llama-perplexity` scores."""

import argparse
import shlex
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from aot.catalog import find_row
from benchmarks.questions import read_questions
from runtime import Engine, IngotError, Sampling
from runtime.format.builds import export
from runtime.system.errors import report_errors
from runtime.system.files import read_text
from runtime.text.template import exchange

CHUNK = 512
CHUNKS = 8
_SCORED = slice(CHUNK // 2, CHUNK - 1)  # The first half of a chunk is only context.
_LONGEST_REPLY = 200

Logits = Callable[[Tensor], Tensor]


def compiled(engine: Engine) -> Logits:
    return lambda chunk: torch.from_numpy(engine.logits(chunk.tolist()))


def in_transformers(model: str | Path, **options: str) -> Logits:
    """In f32. It dequantizes a GGUF file, and unlike llama.cpp does not round activations."""
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **options).requires_grad_(False)
    return lambda chunk: loaded(chunk[None]).logits[0]


class Yardstick:
    """What transformers predicts in f32 on the start of a text."""

    def __init__(self, model: str, text: str) -> None:
        tokens = AutoTokenizer.from_pretrained(model)(text, add_special_tokens=False, verbose=False).input_ids
        if len(tokens) < CHUNKS * CHUNK:
            raise IngotError(f"The text has {len(tokens)} tokens. Give one with at least {CHUNKS * CHUNK}.")
        self._chunks = torch.tensor(tokens[: CHUNKS * CHUNK]).view(CHUNKS, CHUNK)
        self._expected = self._predict(in_transformers(model))
        self.perplexity = self._perplexity(self._expected)

    def score(self, logits: Logits) -> tuple[float, float]:
        """The perplexity, and the mean KL from the float model."""
        actual = self._predict(logits)
        return self._perplexity(actual), (self._expected.exp() * (self._expected - actual)).sum(-1).mean().item()

    def _predict(self, logits: Logits) -> Tensor:
        return torch.cat([logits(chunk)[_SCORED].log_softmax(-1) for chunk in self._chunks])

    def _perplexity(self, predictions: Tensor) -> float:
        return torch.nn.functional.nll_loss(predictions, self._chunks[:, 1:][:, _SCORED].flatten()).exp().item()


def chats(engine: Engine, questions: list[str]) -> str:
    """Every third question, and its answer, in the model's template, until there is enough to score."""
    tokens, tokenizer = list[int](), engine.prompts.tokenizer
    assert tokenizer
    for question in questions[::3]:
        if len(tokens) > (CHUNKS + 1) * CHUNK:
            break
        reply = engine.chat(exchange(question), Sampling(seed=0), max_tokens=_LONGEST_REPLY).finish()
        tokens += engine.prompts.chat(exchange(question)) + engine.prompts.assistant_turn(reply.text)
    return str(tokenizer.decode(tokens, skip_special_tokens=False))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+", help="text files, such as a split of WikiText-2")
    parser.add_argument("--questions", type=Path, help="MT-Bench's, to score on chats too")
    parser.add_argument("--build", action="append", default=[], metavar="OPTIONS", help="another beside the default")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="files of the same model")
    parser.add_argument("--model", default="smollm2_135m", help="default: %(default)s")
    options = parser.parse_args()
    with report_errors():
        texts = {each.stem: read_text(each) for each in options.texts}
        if options.questions:
            writer = Engine(export(options.model, ["--quantization=int8"]))
            texts["chats"] = chats(writer, read_questions(options.questions))
        yardsticks = [Yardstick(find_row(options.model).hf_model_name, each) for each in texts.values()]

        def report(name: str, bits: float, logits: Logits, seconds: str = "") -> None:
            scores = [each.score(logits) for each in yardsticks]
            kls = " | ".join(f"{kl:.3g}" for _, kl in scores)
            print(f"| {name} | {bits:.3f} | {scores[0][0]:.2f} | {kls} | {seconds} |", flush=True)

        print(f"| Weights | Bits | Perplexity | KL: {' | '.join(texts)} | Export, s |")
        print("| --- " * (4 + len(texts)) + "|", f"| transformers | 32 | {yardsticks[0].perplexity:.2f} |", sep="\n")
        for flags in ["", *options.build]:
            start, folder = time.perf_counter(), export(options.model, shlex.split(flags))
            seconds, engine = f"{time.perf_counter() - start:.0f}", Engine(folder)
            report(flags or "The default", engine.manifest.bits_per_weight or 0, compiled(engine), seconds)
        for path in options.gguf:
            tensors = gguf.GGUFReader(path).tensors
            bits = 8 * sum(each.n_bytes for each in tensors) / sum(each.n_elements for each in tensors)
            report(path.name, bits, in_transformers(path.parent, gguf_file=path.name))


if __name__ == "__main__":
    main()
