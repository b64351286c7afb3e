"""Measure how far builds, and any GGUF files, are from the float model, as `llama-perplexity` scores."""

import argparse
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
    """Every third question, which meets each kind, and its answer, in the model's template."""
    tokens, tokenizer = list[int](), engine.prompts.tokenizer
    assert tokenizer
    for question in questions[::3]:
        reply = engine.chat(exchange(question), Sampling(seed=0), max_tokens=_LONGEST_REPLY).finish()
        tokens += engine.prompts.chat(exchange(question)) + engine.prompts.assistant_turn(reply.text)
    return str(tokenizer.decode(tokens, skip_special_tokens=False))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("text", type=Path, help="a text file, such as WikiText-2's test split")
    parser.add_argument("--questions", type=Path, help="MT-Bench's, to score on chats too")
    parser.add_argument("--calibration", type=Path, help="another text file, such as the validation split")
    parser.add_argument("--bits", nargs="+", default=[], help="budgets to try with each calibration")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="files of the same model")
    parser.add_argument("--model", default="smollm2_135m", help="default: %(default)s")
    options = parser.parse_args()
    settings, budgets = [["--quantization=int8"], ["--calibration=none"]], [[f"--bits={n}"] for n in options.bits]
    for source in filter(None, ("auto", options.calibration)):
        settings += [[f"--calibration={source}", *budget] for budget in ([], *budgets)]
    with report_errors():
        texts = [read_text(options.text)]
        if options.questions:
            texts.append(chats(Engine(export(options.model, settings[0])), read_questions(options.questions)))
        yardsticks = [Yardstick(find_row(options.model).hf_model_name, each) for each in texts]

        def report(name: str, bits: float, logits: Logits, seconds: str = "") -> None:
            (perplexity, kl), *others = (each.score(logits) for each in yardsticks)
            on_chats = "".join(f"{each:.3g}" for _, each in others)
            print(f"| {name} | {bits:.2f} | {perplexity:.2f} | {kl:.3g} | {on_chats} | {seconds} |", flush=True)

        print("| Weights | Bits | Perplexity | Mean KL | On chats | Export, s |", "| --- " * 6 + "|", sep="\n")
        print(f"| transformers | 32 | {yardsticks[0].perplexity:.2f} | | | |")
        for flags in settings:
            start, folder = time.perf_counter(), export(options.model, flags)
            seconds, engine = f"{time.perf_counter() - start:.0f}", Engine(folder)
            report(" ".join(flags), engine.manifest.bits_per_weight or 0, compiled(engine), seconds)
        for path in options.gguf:
            tensors = gguf.GGUFReader(path).tensors
            bits = 8 * sum(each.n_bytes for each in tensors) / sum(each.n_elements for each in tensors)
            report(path.name, bits, in_transformers(path.parent, gguf_file=path.name))


if __name__ == "__main__":
    main()
