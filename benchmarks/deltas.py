"""Measure how far a base with each delta is from the fine-tune itself, on the fine-tune's answers to some questions."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from aot.catalog import find_row
from benchmarks.questions import read_questions
from runtime import Engine
from runtime.format.builds import export
from runtime.system.errors import report_errors
from runtime.text.template import exchange

ANSWER_TOKENS = 64
QUESTIONS = 20
_OPTIONS = {
    "f32": ["--quantization=none", "--precision=f32"],
    "int8": ["--quantization=int8", "--calibration=none"],
    "int4": ["--quantization=int4", "--calibration=none"],
}


class Answers:
    """What transformers writes greedily in f32, and what it predicts at each token of that."""

    def __init__(self, model: str, questions: list[str]) -> None:
        self._chats = []
        tokenizer: Any = AutoTokenizer.from_pretrained(model)
        reference: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        options = {"max_new_tokens": ANSWER_TOKENS, "do_sample": False, "output_logits": True}
        for question in questions:
            prompt = tokenizer.apply_chat_template(exchange(question), add_generation_prompt=True, return_tensors="pt")
            written = reference.generate(**prompt, **options, return_dict_in_generate=True)
            self._chats.append((written.sequences[0, :-1].tolist(), torch.cat(written.logits).log_softmax(-1)))

    def score(self, engine: Engine, tenant: str | None = None) -> str:
        """Mean KL, and how often the likeliest token is the same."""
        logits = [engine.logits(tokens, tenant=tenant)[-len(each) :] for tokens, each in self._chats]
        actual = torch.cat(list(map(torch.from_numpy, logits))).log_softmax(-1)
        expected = torch.cat([each for _, each in self._chats])
        divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
        return f"{divergence.abs():.3f}, {(expected.argmax(1) == actual.argmax(1)).float().mean():.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deltas", description=__doc__)
    parser.add_argument("questions", type=Path, help="MT-Bench's question.jsonl")
    parser.add_argument("deltas", type=Path, nargs="+", help="folders from `ingot delta create`")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M", help="default: %(default)s")
    parser.add_argument("--finetune", default="smollm2_135m", help="default: %(default)s")
    options = parser.parse_args()
    with report_errors():
        questions = read_questions(options.questions)
        answers = Answers(find_row(options.finetune).hf_model_name, questions[:: max(1, len(questions) // QUESTIONS)])
        deltas = {each.name: each for each in options.deltas}
        print("| Weights | Base |", *(f"{name} |" for name in deltas), "The fine-tune's own build |")
        print("| --- " * (len(deltas) + 3) + "|")
        for name, flags in _OPTIONS.items():
            engine = Engine(export(options.base, [*flags, f"--tenants={len(deltas)}"]), deltas=deltas)
            scores = [answers.score(engine, each) for each in (None, *deltas)]
            print(f"| {name} |", " | ".join([*scores, answers.score(Engine(export(options.finetune, flags)))]), "|")


if __name__ == "__main__":
    main()
