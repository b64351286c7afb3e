"""Measure how far compiled builds are from the float model: perplexity and mean KL, as `llama-perplexity` scores."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from aot.catalog import find_row
from runtime import Engine, IngotError
from runtime.builds import export
from runtime.errors import reported
from runtime.files import read_text

CHUNK = 512
CHUNKS = 8
_SCORED = slice(CHUNK // 2, CHUNK - 1)  # The first half of a chunk is only context.


class Yardstick:
    """What transformers predicts in f32 on the start of a text."""

    def __init__(self, model: str, text: str) -> None:
        tokens = AutoTokenizer.from_pretrained(model)(text, add_special_tokens=False, verbose=False).input_ids
        if len(tokens) < CHUNKS * CHUNK:
            raise IngotError(f"The text has {len(tokens)} tokens. Give one with at least {CHUNKS * CHUNK}.")
        self._chunks = torch.tensor(tokens[: CHUNKS * CHUNK]).view(CHUNKS, CHUNK)
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        with torch.no_grad():
            self._expected = self._predict(lambda chunk: reference(chunk[None]).logits[0])
        self.perplexity = self._perplexity(self._expected)

    def score(self, engine: Engine) -> tuple[float, float]:
        """A build's perplexity, and its mean KL from the float model."""
        actual = self._predict(lambda chunk: torch.from_numpy(engine.logits(chunk.tolist())))
        return self._perplexity(actual), (self._expected.exp() * (self._expected - actual)).sum(-1).mean().item()

    def _predict(self, logits: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([logits(chunk)[_SCORED].log_softmax(-1) for chunk in self._chunks])

    def _perplexity(self, predictions: Tensor) -> float:
        return torch.nn.functional.nll_loss(predictions, self._chunks[:, 1:][:, _SCORED].flatten()).exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("text", type=Path, help="a text file, such as WikiText-2's test split")
    parser.add_argument("--model", default="smollm2_135m", help="default: %(default)s")
    options = parser.parse_args()
    with reported():
        text = read_text(options.text)
        builds = {name: export(options.model, [f"--quantization={name}"]) for name in ("int4", "int8", "none")}
        yardstick = Yardstick(find_row(options.model).hf_model_name, text)
        print("| Weights | Perplexity | Mean KL |", "| --- | --- | --- |", sep="\n")
        print(f"| transformers, f32 | {yardstick.perplexity:.2f} | |")
        for name, folder in builds.items():
            perplexity, divergence = yardstick.score(Engine(folder))
            print(f"| {name} | {perplexity:.2f} | {divergence:.3g} |")


if __name__ == "__main__":
    main()
