"""Time each way to speculate against plain decoding, in turn on each prompt, and check that the tokens agree."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from aot.progress import counter
from benchmarks.questions import read_questions
from benchmarks.rounds import in_turn
from runtime import Engine, IngotError, Reply, Sampling, Speculation
from runtime.format.builds import find_build
from runtime.system.errors import report_errors
from runtime.text.template import exchange

_CODE = """def load_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            name, quantity, price = line.strip().split(",")
            orders.append({"name": name, "quantity": int(quantity), "price": float(price)})
    return orders


def total_by_name(orders):
    totals = {}
    for order in orders:
        cost = order["quantity"] * order["price"]
        totals[order["name"]] = totals.get(order["name"], 0) + cost
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)
"""
_LETTER = (
    "Dear Ms Carter, thank you for your order of twelve oak chairs. They will leave our workshop on Monday and should"
    " reach your restaurant within three working days. The driver will call an hour before he arrives. Please check"
    " each chair when it is delivered, and tell us about any damage within a week so that we can replace it. The"
    " invoice is attached, and payment is due on the last Monday of the month. We hope that your guests enjoy them."
)
EDITS = [
    f"Rename the variable `orders` to `purchases` in this code, and give all of it again.\n\n```python\n{_CODE}```",
    f"Copy this letter exactly, but replace Monday with Friday.\n\n{_LETTER}",
]
_WHOLE_EDIT = 256  # Tokens.
_HOT = 1.5  # At this temperature hardly a draft token is accepted.


@dataclass
class Total:
    tokens: int = 0
    steps: int = 0
    seconds: float = 0.0

    def add(self, reply: Reply) -> None:
        """The first token belongs to the prompt."""
        self.tokens, self.steps = self.tokens + len(reply.token_ids) - 1, self.steps + reply.steps
        self.seconds += reply.decode_seconds


def compare(name: str, engines: dict[str, Engine], prompts: list[str], temperature: float, most: int) -> list[str]:
    """The first engine is the plain one."""
    names, totals = list(engines), {each: Total() for each in engines}
    with counter(name, len(prompts)) as progress:
        for number, prompt in enumerate(prompts):
            sampling, answers = Sampling(temperature=temperature, seed=number), set()
            for each in in_turn(names, number):
                reply = engines[each].chat(exchange(prompt), sampling, max_tokens=most, reuse_prefix=False).finish()
                totals[each].add(reply)
                answers.add(tuple(reply.token_ids))
            if len(answers) > 1:
                raise IngotError(f"Speculation changed the answer to: {prompt}")
            progress.update()
    return [
        f"| {name} | {each} | {total.tokens / total.steps:.2f} | {total.tokens / total.seconds:.1f}"
        f" | {totals[names[0]].seconds / total.seconds:.2f} |"
        for each, total in totals.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    parser.add_argument("--model", default="smollm2_360m", help="default: %(default)s")
    parser.add_argument("--draft", help="its head (default: none)")
    parser.add_argument("--questions", type=Path, required=True, help="MT-Bench's question.jsonl")
    parser.add_argument("--device")
    parser.add_argument("--sizes", type=int, nargs="*", default=[], help="also the head with these fixed total_token")
    for flag, default in {"threads": 2, "new-tokens": 128, "every": 1}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    with report_errors():
        questions = read_questions(options.questions)[:: options.every]
        ways = {method: (None, Speculation(method=method)) for method in ("off", "ngram")}
        if draft := options.draft:
            ways |= {method: (draft, Speculation(method=method)) for method in ("eagle", "auto")}
            for size in options.sizes:
                fixed = Speculation(
                    method="eagle", total_token=size, depth=size.bit_length() - 1, top_k=min(size - 1, 10)
                )
                ways[f"eagle, {size} tokens"] = draft, fixed
        engines = {
            name: Engine(
                find_build(
                    options.model, options.device, {"draft": head, "quantization": "int4", "calibration": "none"}
                ),
                device=options.device,
                threads=options.threads,
                speculation=speculation,
            )
            for name, (head, speculation) in ways.items()
        }
        rows = compare("Questions, greedy", engines, questions, 0, options.new_tokens)
        rows += compare("Questions at 0.7", engines, questions[::8], 0.7, options.new_tokens)
        rows += compare(f"Questions at {_HOT}", engines, questions[::8], _HOT, options.new_tokens)
        rows += compare("Copy and edit", engines, EDITS * 3, 0, _WHOLE_EDIT)
        print("| Work | --speculate | Tokens per step | Tokens/s | Over plain |", "| --- " * 5 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
